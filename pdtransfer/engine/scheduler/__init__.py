"""The parts of an integration that run in an engine's scheduler."""
