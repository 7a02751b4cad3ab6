"""Settings, from LMCache's YAML files, the environment and keywords."""

from pdtransfer.config.settings import PDConfig

__all__ = ["PDConfig"]
