"""The three flows between two servers, driven as their proxies drive them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.kit import HOST, Proxy
from tests.vllm.servers import fresh_id


def staged(prefiller, decoder, prompt, **fields):
    with closing(Proxy()) as proxy:
        spec = decoder.spec(fresh_id(), proxy_host=HOST, proxy_port=proxy.port)
        spec["report_failures"] = True
        prefiller.complete(prompt, {"disagg_spec": spec}, **_for_prefiller(fields))
        for _ in range(decoder.ranks):
            assert proxy.next()["type"] == "ProxyNotif"
    return decoder.complete(prompt, **fields)


def streamed(prefiller, decoder, prompt, req_id=None, **fields):
    req_id = req_id or fresh_id()
    params = {"disagg_spec": decoder.spec(req_id, flow="streamed"), "pd_hand_over": True}
    with ThreadPoolExecutor() as pool:
        prefill = pool.submit(prefiller.complete, prompt, params, **_for_prefiller(fields))
        answer = decoder.complete(prompt, waiting_for(req_id), **fields)
        prefill.result()
    return answer


def held(prefiller, decoder, prompt, **fields):
    return decoder.complete(prompt, hold(prefiller, prompt, **fields), **fields)


def hold(prefiller, prompt, **fields):
    reply = prefiller.complete(prompt, {"do_remote_decode": True}, **_for_prefiller(fields))
    return reply["kv_transfer_params"]


def waiting_for(req_id):
    return {"do_remote_prefill": True, "pd_req_id": req_id}


def _for_prefiller(fields):
    return fields | {"max_tokens": 1} | ({"min_tokens": 1} if fields.get("min_tokens") else {})


FLOWS = [staged, streamed, held]


def sent(flow, tokens):
    """Count the tokens of a prompt that travel. The last does only with a handed-over token."""
    return tokens - (flow is staged or tokens == 1)
