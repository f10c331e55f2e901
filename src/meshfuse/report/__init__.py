"""What the compiler did with a program."""

from meshfuse.report.report import Report

__all__ = ["Report"]
