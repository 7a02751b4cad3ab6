"""The RAM and SSD cache inside the connector."""
