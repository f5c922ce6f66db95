"""The exception for invalid user input."""


class InputError(ValueError):
    """A file, message or setting that the user supplied is invalid.

    The message is one line: `cause`, then `fix` if there is one. `code` identifies the fault in the drop
    counts and on /diagnostics.
    """

    def __init__(self, cause: str, fix: str = "", code: str = "") -> None:
        super().__init__(f"{cause}; {fix}" if fix else cause)
        self.cause = cause
        self.fix = fix
        self.code = code
