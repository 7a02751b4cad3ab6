import dataclasses
import textwrap

import pytest

from pdtransfer.config import PDConfig
from pdtransfer.errors import ConfigError

CLEAN = """\
enable_pd: true
pd_role: "receiver"  # the décodeur
pd_buffer_size: 2147483648
pd_peer_init_port: [7300, 7301]
pd_peer_alloc_port: [7400, 7401]
"""
EXPECTED = PDConfig(
    pd_role="receiver",
    pd_buffer_size=2 << 30,
    pd_peer_init_port=(7300, 7301),
    pd_peer_alloc_port=(7400, 7401),
)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(": ", ":\t"),
        CLEAN.replace(": ", ":\u00a0"),
        CLEAN.replace(": ", ":"),
        CLEAN.replace(": ", " = "),
        CLEAN.replace('"receiver"', "\u201cReceiver\u201d"),
        CLEAN.replace("pd_buffer_size", "PD-Buffer-Size"),
        CLEAN.replace("[7300, 7301]", "\n  - 07300\n  - '7301'"),
        textwrap.indent(CLEAN, "    "),
        f"---\n{CLEAN}---\n",
        f"```yaml\n{CLEAN}```\n",
        CLEAN + "pd_role: receiver\nremote_url: lm://cache:1\nextra_config: {a: [1]}\n",
        "base: &base\n  pd_buffer_size: 1\n  chunk_size: 256\n<<: *base\n" + CLEAN,
        CLEAN.replace("enable_pd", "enable_nixl: True\nenable_xpyd").replace("\npd_", "\nnixl_"),
        CLEAN.replace(": ", "\uff1a").replace("21474", "\uff12\uff11\uff14\uff17\uff14"),
        CLEAN.replace(" ", "\u00a0").replace("\n", "\u200b\t\n"),
        CLEAN.replace("[7300, 7301]", "[\u20187300\u2019,\t\u201c7301\u201d]"),
        CLEAN.replace("pd_buffer_size", "extra_config:\n  other: 1\n  pd_buffer_size"),
    ],
    ids=range(24),
)
def test_a_file_as_people_save_it(write, content):
    assert PDConfig.load(write(content)) == EXPECTED


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("pd_buffer_size", "2GiB", 2 << 30),
        ("pd_buffer_size", "1.5 gi", 3 << 29),
        ("pd_buffer_size", "2GB", 2 * 10**9),
        ("pd_buffer_size", "1e9", 10**9),
        ("pd_buffer_size", "1.073741824e+09", 1 << 30),
        ("pd_buffer_size", "'1073741824'", 1 << 30),
        ("pd_buffer_size", "1,073,741,824", 1 << 30),
        ("pd_buffer_size", "1_073_741_824", 1 << 30),
        ("pd_peer_init_port", "7300", (7300,)),
        ("pd_peer_init_port", "7301,7302", (7301, 7302)),
        ("pd_peer_init_port", "'[7301, 7302]'", (7301, 7302)),
        ("pd_peer_init_port", "7300-7302", (7300, 7301, 7302)),
        ("pd_peer_init_port", "NULL", ()),
        ("pd_peer_host", "[fd00::1]", "fd00::1"),
        ("pd_lease_sec", "500ms", 0.5),
        ("pd_secret", "1e5", "1e5"),
        ("pd_notify_failures", "Yes", True),
        ("nixl_backends", "ucx", ("UCX",)),
        ("pd_allowed_receivers", "[a, 'b:1', 10.0.0.1/8]", ("a", "b:1", "10.0.0.0/8")),
        ("local_disk", "file://local_disk/", "local_disk"),
        ("local_disk", "file:///cache", "/cache"),
        ("local_disk", "file:/cache", "/cache"),
        ("max_local_cpu_size", "512MiB", 0.5),
        ("max_local_disk_size", "100", 100.0),
    ],
)
def test_spellings(write, key, typed, value):
    config = PDConfig.load(write(f"{key}: {typed}"))
    assert getattr(config, key) == value
    assert dataclasses.replace(config) == config == PDConfig(**{key: value})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\npd_bufer_size: 1", ":2: pd_bufer_size .* did you mean pd_buffer_size"),
        ("pd_buffer_size: 1,5GiB", "pd_buffer_size: .* such as 2GiB"),
        ("pd_buffer_size: 1,500GiB", "decimals or thousands"),
        ("pd_buffer_size: 1.5", "pd_buffer_size"),
        ("pd_buffer_size: -1", "pd_buffer_size"),
        ("pd_peer_init_port: 7,300", "one port or two"),
        ("pd_peer_init_port: 70000", "up to 65535"),
        ("pd_peer_init_port: 7300\npd_peer_alloc_port: 7300", "used twice"),
        ("pd_peer_init_port: [1, 2]\npd_peer_alloc_port: 3", "one port for each"),
        ("pd_peer_host: tcp://host:1", "no scheme or port"),
        ("pd_lease_sec: 0", "positive"),
        ("pd_lease_sec: .nan", "positive"),
        ("pd_role: sender\npd_role: receiver", "set twice"),
        ("pd_role: {a: b}", "sender, receiver, both"),
        ("enable_pd: true", "pd_role: missing"),
        ("pd_role: sender\npd_proxy_host: proxy", "go together"),
        ("pd_role: sender\ntransfer_channel: mock", "write nixl"),
        ("pd_bidirectional: true", "pd_bidirectional"),
        ("nixl_role: sender\nnixl_peer_port: 5555", "pd_peer_init_port and pd_peer_alloc_port"),
        ("pd_secret_file: ~nobody-here/secret", "no user's home"),
        ("local_disk: ~nobody-here/cache", "no user's home"),
        ("local_disk: ['/a,b', /c]", "read as two folders"),
        ('pd_model_id: "a\\U99999999"', "single quotes"),
        ('pd_model_id: "a\\ud800"', "single quotes"),
        ('local_disk: "/a\\0"', "single quotes"),
        ("a: &a {<<: *a}\n<<: *a", "contains itself"),
        ("- a\n- b", "key: value"),
        ("a: 1\n  b: 2", ":2: not valid YAML"),
    ],
)
def test_mistakes_name_the_file_and_the_fix(write, content, message):
    with pytest.raises(ConfigError, match=f"config.yaml.*{message}"):
        PDConfig.load(write(content))


@pytest.mark.parametrize(
    "value",
    [
        "/mnt/\u30ad\u30e3\uff08\uff11\uff09",
        "/mnt/\u0434\u2116",
        "/mnt/cafe\u0301",
        "/mnt/it\u2019s \u201chere\u201d",
        "/mnt/a\u00a0b\u200bc\uff1a d",
        "/mnt/link/../cache",
    ],
    ids=ascii,
)
@pytest.mark.parametrize("form", ["{}", "'{}'", '"{}"  # a note', "\u2018{}\u2019"], ids=ascii)
def test_paths_and_secrets_are_kept_as_typed(write, value, form):
    typed = form.format(value)
    for folders in (typed, f"[{typed}\n]", f"\n  - {typed}"):
        config = PDConfig.load(write(f"local_disk: {folders}\npd_secret: {typed}\n"))
        assert (config.local_disk, config.pd_secret) == (value, value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("security:\n  pd_secret: hunter2", ":2: pd_secret is indented"),
        ("a:\n  - b: {pd_allowed_receivers: [c]}", ":2: pd_allowed_receivers is indented"),
        ("model:\n  pd_model_id: v2", ":2: pd_model_id is indented"),
        ("secret: hunter2", "did you mean pd_secret"),
        ("pdsecret_file: /secret", "did you mean pd_secret_file"),
        ("allowed_recievers: [a]", "did you mean pd_allowed_receivers"),
        ("\npd_secret: #hunter2", ":2: .*quote it"),
        ("pd_secret: !hunter2", "quote it"),
        ("pd_secret: &hunter2", "quote it"),
    ],
)
def test_a_safeguard_is_never_dropped_over_a_slip(write, content, message):
    with pytest.raises(ConfigError, match=message) as caught:
        PDConfig.load(write(content))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("variable", ["PDTRANSFER_PD_SECRT", "PDTRANSFER_SECRET_FILE"])
def test_a_misspelled_variable_for_the_secret_is_an_error(monkeypatch, variable):
    monkeypatch.setenv(variable, "hunter2")
    with pytest.raises(ConfigError, match=f"{variable} .* did you mean PDTRANSFER_PD_SECRET"):
        PDConfig.load()


@pytest.mark.parametrize(
    "content", ["extra_config:\n  pd_secret: hunter2", "base: &b\n  pd_secret: hunter2\n<<: *b"]
)
def test_a_secret_is_read_where_lmcache_or_a_merge_puts_it(write, caplog, content):
    assert PDConfig.load(write(content)).pd_secret == "hunter2"
    assert not caplog.text


def test_later_sources_win(write, monkeypatch):
    path = write("chunk_size: 1\npd_lease_sec: 1\npd_layer_groups: 1\npd_max_prefill_len: 1")
    monkeypatch.setenv("LMCACHE_CONFIG_FILE", str(path))
    for key in ("PD_LEASE_SEC", "PD_LAYER_GROUPS", "PD_MAX_PREFILL_LEN"):
        monkeypatch.setenv(f"LMCACHE_{key}", "2")
    for key in ("PD_LAYER_GROUPS", "PD_MAX_PREFILL_LEN"):
        monkeypatch.setenv(f"PDTRANSFER_{key}", "3")
    config = PDConfig.load(pd_max_prefill_len=4)
    assert (config.chunk_size, config.pd_lease_sec, config.pd_layer_groups) == (1, 2, 3)
    assert (config.pd_max_prefill_len, config.pd_progress_timeout_sec) == (4, 8)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("LMCACHE_NIXL_ROLE", "both sides")
    with pytest.raises(ConfigError, match=r"\$LMCACHE_NIXL_ROLE"):
        PDConfig.load()


@pytest.mark.parametrize("prefix", ["LMCACHE_", "PDTRANSFER_"])
@pytest.mark.parametrize("link", ["tcp://192.0.2.7:7500", "udp://[2001:db8::7]:53"])
@pytest.mark.parametrize("key", ["PD_PROXY_PORT", "NIXL_PROXY_PORT", "PD_PEER_INIT_PORT"])
def test_a_kubernetes_service_link_is_ignored(write, monkeypatch, caplog, prefix, link, key):
    path = write("pd_proxy_host: proxy\npd_proxy_port: 7000")
    expected = PDConfig.load(path)
    monkeypatch.setenv(prefix + key, link)
    assert PDConfig.load(path) == expected
    assert f"${prefix}{key} is ignored" in caplog.text


def test_what_is_not_honoured_is_said(write, caplog):
    content = "enable_pd: false\npd_role: sender\npd_allocation_timeout_sec: .inf\nchunk_sise: 8"
    assert PDConfig.load(write(content)) == PDConfig()
    for warning in ("pd_role is ignored", "every wait is finite", "did you mean chunk_size"):
        assert warning in caplog.text


def test_the_secret_is_never_shown(write):
    config = PDConfig.from_dict({"pd_secret_file": write("hunter2\r\n", "secret")})
    assert config.pd_secret == "hunter2"
    assert "hunter2" not in repr(config)
    for line in ("[hunter2]", '"hunter2', "*hunter2", "hunter2: x", "!hunter2!x y"):
        with pytest.raises(ConfigError) as caught:
            PDConfig.load(write(f"pd_secret: {line}"))
        assert "hunter2" not in str(caught.value)


def test_an_empty_secret_file_does_not_turn_security_off(write):
    with pytest.raises(ConfigError, match="is empty"):
        PDConfig.from_dict({"pd_secret_file": write("\n")})


def test_a_pool_rounds_down_to_whole_chunks():
    assert PDConfig(pd_buffer_size=1073741824).pages(29360128) == 36
    with pytest.raises(ConfigError, match=r"pd_buffer_size: 100 .* 101"):
        PDConfig(pd_buffer_size=100).pages(101)


def test_each_rank_needs_a_port():
    key = "pd_peer_init_port"
    assert EXPECTED.port(key, 1) == 7301
    assert PDConfig().port(key, 5) == PDConfig(pd_peer_init_port=0).port(key, 5) == 0
    with pytest.raises(ConfigError, match=f"{key}.* rank 1"):
        PDConfig(pd_peer_init_port=7300).port(key, 1)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("on", "on"), ("'ON'", "on"), ("true", "on"), ("off", "off"), ("no", "off"), ("Auto", "auto")],
)
def test_compression_reads_the_same_whether_or_not_yaml_makes_it_a_boolean(write, typed, meant):
    assert PDConfig.load(write(f"pd_compression: {typed}\n")).pd_compression == meant


def test_compression_is_auto_unless_it_is_set_and_names_no_algorithm(write):
    assert PDConfig().pd_compression == "auto"
    with pytest.raises(ConfigError, match=r"pd_compression.*write auto, on or off"):
        PDConfig.load(write("pd_compression: zstd\n"))
