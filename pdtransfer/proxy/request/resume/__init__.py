"""Lets a streamed answer go on from another decoder, when its own is lost.

The new decoder gets the prompt and the answer so far as token ids, since text may tokenize anew.

- `transcript.py` takes those ids out of each stream that could go on, and keeps them.
- `cut.py` finds the last token from which the answer can go on exactly.
- `sequel.py` is the request for the rest, and makes its events look like the first decoder's.
- `resumer.py` takes one request through those steps.
"""
