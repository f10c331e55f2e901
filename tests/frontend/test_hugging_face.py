"""Unmodified models and tools of Hugging Face's, under jit."""

import copy

import pytest
import torch
from kept_traces import traced_frames
from torch.testing import assert_close

from meshfuse import jit

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:meshfuse.jit runs part")

IDS = torch.tensor([[1, 5, 3, 9]])


@pytest.fixture
def model():
    config = transformers.LlamaConfig(
        hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=50
    )
    return transformers.LlamaForCausalLM(config)


def test_a_call_with_default_arguments_is_one_graph(model, programs):
    got, want = (run(IDS, labels=IDS) for run in (jit(model), model))
    assert type(got) is type(want)
    assert_close(got.logits, want.logits)
    assert_close(got.past_key_values.layers[0].keys, want.past_key_values.layers[0].keys)
    assert_close(*(torch.autograd.grad(output.loss, list(model.parameters())) for output in (got, want)))
    assert programs[0].runs == 1 and sum(program.runs for program in programs) == 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_is_compiled(model, programs, cache):
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    model.eval()
    want = copy.deepcopy(model).generate(IDS, **options)
    got = jit(model).generate(IDS, **options)
    assert_close((got.sequences, got.logits), (want.sequences, want.logits))
    assert len(programs) <= 3 and sum(program.runs for program in programs) == 6


@pytest.mark.keeps_traces
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_another_model_of_the_same_kind_loads_the_trace(model, device):
    ids = IDS.to(device)
    for traces in (1, 0):
        torch.compiler.reset()
        another = type(model)(copy.deepcopy(model.config)).to(device).eval()
        expected = another(ids).logits  # first: a process's first attention on a GPU reorders PyTorch's kernels
        with traced_frames() as traced:
            assert_close(jit(another)(ids).logits, expected)
        assert len(traced) == traces


@torch.no_grad()
def test_an_adapter_is_switched_and_merged(programs):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    model, x = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), config), torch.randn(2, 4)
    model.add_adapter("other", config)
    compiled = jit(model)
    for change in (model.eval, lambda: model.set_adapter("other"), model.merge_adapter, model.unmerge_adapter):
        change()
        assert_close(compiled(x), model(x))
    with model.disable_adapter():
        assert_close(compiled(x), model(x))
    assert sum(program.runs for program in programs) == 5


def test_the_trainer_takes_a_jitted_model(model, programs, tmp_path):
    pytest.importorskip("accelerate")
    data = [{"input_ids": IDS[0], "labels": IDS[0], "unused": 0}] * 4
    options = {"max_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(tmp_path), report_to=[], **options)
    plain = copy.deepcopy(model)
    trainers = [transformers.Trainer(each, arguments, train_dataset=data) for each in (plain, jit(model))]
    assert_close(*(torch.tensor(trainer.train().training_loss) for trainer in trainers))
    assert sum(program.runs for program in programs) == 4
    trainers[1].save_model(str(tmp_path / "saved"))
    assert_close(type(model).from_pretrained(tmp_path / "saved").state_dict(), model.state_dict())


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_makes_no_library_call_after_the_prompt(cache):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=50)).eval()
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
    want, jitted = model.generate(IDS, **options), jit(model)
    jitted.generate(IDS, **options)
    with torch.profiler.profile() as profile:
        assert torch.equal(jitted.generate(IDS, **options), want)
    assert not {"aten::mm", "aten::addmm", "aten::bmm"} & {event.name for event in profile.events()}
