import os

import pytest

# Torch's idle threads spin, which takes a core from the suite or the server beside this one.
os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest.register_assert_rewrite("tests.memory.support", "tests.vllm.hits")
