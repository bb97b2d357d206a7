"""The error raised for data that cannot be used."""


class DataError(ValueError):
    """Labels or features are wrong. The message is one line that names the cause and the cure."""
