"""The commands that try a live set-up, and name what is wrong with it."""
