"""The part of an integration that runs beside each rank's model. It begins in worker.py."""
