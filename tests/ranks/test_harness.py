import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist

from ranks import on_ranks


@pytest.mark.parametrize("scale", [lambda x: x, lambda x: 2 * x], ids=["once", "twice"])
@on_ranks(devices=["cpu", "cuda"])
def test_ranks_are_processes_with_parameters_and_fixtures(world, scale, tmp_path):
    process_ids = [None] * world.size
    dist.all_gather_object(process_ids, os.getpid())
    total = scale(torch.ones(2, device=world.device))
    dist.all_reduce(total)

    assert len(set(process_ids)) == world.size == world.mesh().size()
    assert total.tolist() == [scale(world.size)] * 2
    assert tmp_path.is_dir()


@pytest.mark.slow
def test_trouble_on_one_rank_is_reported_and_spares_later_tests(tmp_path):
    report = tmp_path / "report.xml"
    cases = Path(__file__).with_name("trial_cases.py")
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"--junitxml={report}", cases]
    output = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    verdicts = {
        case.get("name").partition("[")[0]: [f"{note.tag}: {note.get('message')}" for note in case]
        for case in ElementTree.parse(report).iter("testcase")
    }

    assert verdicts["test_one_rank_fails"][0].startswith("failure: Failed: rank 1 of 3 failed")
    assert "assert 1 == 0" in verdicts["test_one_rank_fails"][0]
    assert "rank 2 of 3 stuck" in verdicts["test_one_rank_fails"][0]
    assert "last words of one rank" in output.partition("Captured log of rank 1")[2]
    assert verdicts["test_one_rank_crashes"][0].startswith("failure: Failed: rank 1 of 2 died:\nexit code 7")
    assert verdicts["test_one_rank_skips"] == ["skipped: not on this rank"]
    assert verdicts["test_needs_two_machines"] == ["skipped: needs at least 2 machines, and has 1"]
    assert verdicts["test_changes_settings"] == verdicts["test_sees_none_of_them"] == []
