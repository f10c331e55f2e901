"""What the compiler did with a program."""

from meshfuse.report.report import Report, make_report

__all__ = ["Report", "make_report"]
