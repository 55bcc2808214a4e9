"""The release number. It is in the source because saved models carry a copy of the source."""

__version__ = "0.1.0"
