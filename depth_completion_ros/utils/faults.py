"""The record of a failed check."""

from dataclasses import dataclass

from depth_completion_ros.errors import InputError


@dataclass(frozen=True)
class Fault:
    """A fault code with its cause and fix, as logged and published on /diagnostics."""

    code: str
    cause: str
    fix: str
    blocking: bool = True
    """Whether frames are dropped while the fault is active."""

    def __str__(self) -> str:
        return f"{self.cause}; {self.fix}" if self.fix else self.cause

    @classmethod
    def from_error(cls, error: InputError, code: str = "bad_input") -> "Fault":
        """Convert `error` to a blocking fault. `code` is the default for an empty `error.code`."""
        return cls(error.code or code, error.cause, error.fix)
