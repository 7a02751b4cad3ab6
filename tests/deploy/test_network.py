"""Who the rendered NetworkPolicies admit, by Kubernetes' rules for ingress."""

from tests.deploy.support import EVERYTHING, container, pod, render

COMPONENTS = ["proxy", "prefiller", "decoder", "cache"]
HTTP, REPORTS, FREE_PORT = 8000, 7500, 41234
STRANGER = "serving", {"app": "other"}
PROMETHEUS = "monitoring", {"app.kubernetes.io/name": "prometheus"}


def selects(selector, labels):
    return selector.get("matchLabels", {}).items() <= labels.items()


def is_among(source, peers):
    namespace, labels = source
    here = {"matchLabels": {"kubernetes.io/metadata.name": "serving"}}
    return not peers or any(
        selects(peer.get("namespaceSelector", here), {"kubernetes.io/metadata.name": namespace})
        and selects(peer.get("podSelector", {}), labels)
        for peer in peers
    )


def reached(objects, source):
    """The components and ports that a pod, given as its namespace and labels, can connect to."""
    policies = [x["spec"] for (kind, _), x in objects.items() if kind == "NetworkPolicy"]
    found = set()
    for component in COMPONENTS:
        labels = pod(objects, component)["metadata"]["labels"]
        numbers = {x["name"]: x["containerPort"] for x in container(objects, component)["ports"]}
        own = [x for x in policies if selects(x["podSelector"], labels)]
        for rule in [rule for x in own for rule in x["ingress"]] if own else [{}]:
            if is_among(source, rule.get("from")):
                ports = [numbers[x["port"]] for x in rule.get("ports", ())]
                found |= {(component, port) for port in ports or (HTTP, REPORTS, FREE_PORT)}
    return found


def everywhere(*ports):
    return {(component, port) for component in COMPONENTS for port in ports}


def test_by_default_other_pods_reach_only_the_proxys_http_port(objects):
    assert reached(objects, STRANGER) == {("proxy", HTTP)}
    assert reached(objects, PROMETHEUS) == everywhere(HTTP)
    for component in COMPONENTS:
        labels = pod(objects, component)["metadata"]["labels"]
        assert reached(objects, ("serving", labels)) == everywhere(HTTP, REPORTS, FREE_PORT)
        assert reached(objects, ("elsewhere", labels)) == {("proxy", HTTP)}
        another_release = labels | {"app.kubernetes.io/instance": "other"}
        assert reached(objects, ("serving", another_release)) == {("proxy", HTTP)}


def test_prometheus_is_not_admitted_unless_it_scrapes():
    assert reached(render({"cache": EVERYTHING["cache"]}), PROMETHEUS) == {("proxy", HTTP)}


def test_values_admit_clients_prometheus_and_the_remote_store():
    names = ["clients", "prometheus", "remoteStore"]
    peers = {name: [{"podSelector": {"matchLabels": {"app": name}}}] for name in names}
    objects = render(EVERYTHING | {"networkPolicy": peers})
    clients, prometheus, store = (reached(objects, ("serving", {"app": x})) for x in names)
    assert clients == {("proxy", HTTP)}
    assert prometheus == everywhere(HTTP)
    assert store == {("cache", port) for port in (HTTP, REPORTS, FREE_PORT)}
    assert not reached(objects, STRANGER) | reached(objects, PROMETHEUS)


def test_the_policy_can_be_turned_off():
    objects = render(EVERYTHING | {"networkPolicy.enabled": False})
    assert reached(objects, STRANGER) == everywhere(HTTP, REPORTS, FREE_PORT)
