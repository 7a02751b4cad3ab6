"""pdtransfer's proxy behind the flags of LMCache's disagg_proxy_server.py.

python examples/disagg_proxy.py --port 9100 --prefiller-port 7100 --decoder-port 7200 \
    --decoder-init-port 7300 --decoder-alloc-port 7400 --proxy-port 7500
"""

import sys

from pdtransfer.errors import PDError
from pdtransfer.proxy import lmcache_flags, server

if __name__ == "__main__":
    try:
        server.run(lmcache_flags.parse())
    except PDError as error:
        sys.exit(f"error: {error}")
