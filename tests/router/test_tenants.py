"""Files of keys and tenants, the scope of the prefix cache, and who a keyless router answers."""

import codecs
import hashlib
import itertools
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.common.errors import HeadwayError, RequestError
from headway.router.api.security import Security
from headway.router.settings import Listening
from headway.router.tenants import Tenant, Tenants, fairness_id_of, party_of

CLEAN = """\
# Who may call.
[tenants.search]
keys = ["sk-one", "sk-two"]  # The second is being replaced.
weight = 2
max_requests = 200
admin = true

[tenants.mail]
keys = [
  "sk-three",
]
"""
OWNERS = {"sk-one": "search", "sk-two": "search", "sk-three": "mail", "sk-four": None, "": None}


def owner(tenants, key):
    try:
        return tenants.identify({"authorization": f"Bearer {key}"}).name
    except RequestError as error:
        assert error.code.name == "UNAUTHENTICATED"
        return None


def read(folder, data, flag="tenants"):
    (path := folder / "keys").write_bytes(data if isinstance(data, bytes) else data.encode())
    return Tenants(Listening(**{flag: str(path)}))


spaces = st.sampled_from(["", " ", "\t", "   ", "\N{NO-BREAK SPACE}"])


@given(
    mark=st.sampled_from([b"", codecs.BOM_UTF8]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\r\n\r\n"]),
    gaps=st.tuples(spaces, spaces, spaces, spaces),
    has_last_newline=st.booleans(),
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(
    tmp_path_factory, mark, newline, gaps, has_last_newline
):
    before, after, in_quotes, in_header = gaps
    text = CLEAN.replace('"sk-two"', f'"{in_quotes}sk-two{in_quotes}"')
    text = text.replace("[tenants.mail]", f'[{in_header}tenants.{in_header}"mail{in_quotes}"]')
    text = newline.join(before + line + after for line in text.splitlines())
    data = mark + (text + newline * has_last_newline).encode()
    tenants = read(tmp_path_factory.getbasetemp(), data)
    assert {key: owner(tenants, key) for key in OWNERS} == OWNERS
    assert tenants.identify({"x-api-key": "sk-two"}) == Tenant("search", weight=2, max_requests=200)
    assert tenants.identify({"x-api-key": "sk-three"}) == Tenant("mail", 1, max_requests=None)


@pytest.mark.parametrize(
    ("good", "bad", "line", "cause"),
    [
        ("weight = 2", "weight = two", 4, "not TOML"),
        ("weight = 2", "weight = 0", 4, "weight of search must be a number from 0.001 to 1000000"),
        ("weight = 2", "weight = nan", 4, "weight of search"),
        ("weight = 2", "weight = inf", 4, "weight of search"),
        ("weight = 2", "weight = 1e-9", 4, "weight of search"),
        ("weight = 2", "weight = true", 4, "weight of search"),
        ("200", "0", 5, "max_requests of search"),
        ("weight = 2", "wieght = 2", 4, "may have only keys, weight"),
        ("weight = 2", 'sk-secret = "search"', 4, "may have only"),
        ("200", "2.5", 5, "max_requests of search"),
        ("true", '"yes"', 6, "admin of search"),
        ('["sk-one", "sk-two"]', '"sk-one"', 3, "a list of keys"),
        ('"sk-two"', "\N{LEFT DOUBLE QUOTATION MARK}sk-two", 3, "not TOML"),
        ('"sk-three"', '"sk three"', 10, "one word"),
        ('"sk-three"', '""', 10, "one word"),
        ('"sk-three"', "12345", 10, "one word"),
        ('"sk-three"', '"sk-one"', 10, "mail has a key that search has too"),
        ("keys = [\n", "key = [\n", 9, "needs keys"),
        ('keys = [\n  "sk-three",\n]', "", 8, "needs keys"),
        ("tenants.mail", "tenants.search", 8, "not TOML: Cannot declare"),
        ("tenants.mail", 'tenants."search "', 8, "its own name"),
        ("tenants.mail", "tenant.mail", 8, "tables such as [tenants.NAME]"),
        (",\n]\n", ",\n", 10, "not TOML"),
        (CLEAN, "", 1, "tables such as"),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_without_a_key(tmp_path, good, bad, line, cause):
    for newline in ("\n", "\r\n"):
        with pytest.raises(HeadwayError, match=f"--tenants .*keys, line {line}: ") as raised:
            read(tmp_path, CLEAN.replace(good, bad).replace("\n", newline))
        assert cause in str(raised.value) and "sk-" not in str(raised.value)


def test_a_file_that_is_not_utf_8_is_named_with_its_line(tmp_path):
    with pytest.raises(HeadwayError, match="line 1: it is not UTF-8"):
        read(tmp_path, CLEAN.encode("utf-16"))
    with pytest.raises(HeadwayError, match="line 8: it is not UTF-8"):
        read(tmp_path, CLEAN.replace("mail]", "mail] # é").encode("latin-1"))


def test_a_file_of_keys_has_one_on_each_line(tmp_path):
    tenants = read(tmp_path, "\ufeff old \r\n\r\n#revoked\r\nnew\r\n", "api_key_file")
    owners = [owner(tenants, key) for key in ("old", "new", "#revoked", "revoked", "")]
    assert owners == ["default", "default", None, None, None]
    (tmp_path / "keys").write_text("#new\n")
    assert [owner(tenants, key) for key in ("new", "#new", "")] == [None] * 3
    with pytest.raises(HeadwayError, match="line 2: it must hold one word"):
        read(tmp_path, "one\ntwo words\n", "api_key_file")


def test_a_changed_file_counts_at_once_unless_it_is_bad(tmp_path, caplog):
    tenants = read(tmp_path, CLEAN)
    (tmp_path / "keys").write_text(CLEAN.replace("sk-two", "sk-four"))
    assert (owner(tenants, "sk-two"), owner(tenants, "sk-four")) == (None, "search")
    for spoil in (lambda path: path.write_text("[tenants"), os.remove):
        caplog.clear()
        spoil(tmp_path / "keys")
        assert [owner(tenants, "sk-four") for _ in range(3)] == ["search"] * 3
        assert caplog.text.count("what was read before stays in use") == 1
    (tmp_path / "keys").write_text(CLEAN)
    assert owner(tenants, "sk-four") is None


@pytest.mark.parametrize(("sharing", "counted"), [("user", 0), ("tenant", 1), ("all", 2)])
def test_two_requests_share_a_salt_only_if_they_share_a_scope(sharing, counted):
    salt = Tenants(Listening(share_prefixes=sharing)).cache_salt
    words = ["", "a", "b", "ab", 'a", "b', salt("a", "b", ""), salt("default", "a", "")]
    scopes = {}
    for tenant, user, own, named in itertools.product(["default", "a", "ab"], words, words, words):
        scope = ((user, named), tenant, own)[counted:]
        scopes.setdefault(salt(tenant, user, own, named), set()).add(scope)
    assert all(len(same) == 1 for same in scopes.values())
    assert len(scopes) == len(set().union(*scopes.values()))


def test_a_stored_prefix_keeps_its_salt():
    salt = Tenants(Listening()).cache_salt
    assert salt("default", "", "") == ""
    assert salt("a", "ann", "") == hashlib.sha256(b'["a", "ann", ""]').hexdigest()


def test_a_gateways_header_names_the_party_before_the_end_user_does():
    def party(user="", new="", old=""):
        headers = {"x-llm-d-inference-fairness-id": new, "x-gateway-inference-fairness-id": old}
        return party_of(fairness_id_of(headers), user)

    assert party() == party(new=" ") == ""
    assert party("ann") == party(old="ann") == party("bob", "ann", "eve") != party("bob")
    assert len(party("ann" * 10_000)) == 32


def refusal(listening, **headers):
    try:
        Security(listening).refuse_web_pages(headers)
    except RequestError as error:
        assert error.code.name == "PERMISSION_DENIED"
        return error.message
    return ""


def test_the_hosts_that_a_keyless_router_answers_to():
    plain, named = Listening(), Listening(allowed_hosts="LLM.example:80, *.corp.example")
    exposed = Listening(host="0.0.0.0", no_api_key=True)
    for host in ("localhost", "LOCALHOST.:8000", "a.localhost", "127.1.2.3:1", "[::1]:8000"):
        assert not refusal(plain, host=host)
    for host in ("localhost.evil.example", "127.0.0.1.evil.example", "evil-localhost", "[x"):
        assert all("--allowed-hosts" in refusal(one, host=host) for one in (plain, named, exposed))
    for host in ("llm.example:8000", "a.corp.example"):
        assert refusal(plain, host=host) and not refusal(named, host=host)
    for host in ("192.0.2.7:8000", "[2001:db8::1]"):
        assert refusal(plain, host=host) and not refusal(exposed, host=host)
    with pytest.raises(HeadwayError, match="--allowed-hosts"):
        Security(Listening(allowed_hosts="http://llm.example/"))


def test_the_origins_that_a_keyless_router_answers_to():
    host = "localhost:8000"
    assert not refusal(Listening(), host=host, origin="http://localhost:8000")
    for origin in ("https://evil.example", "http://localhost:3000", "null"):
        assert "--allowed-origins" in refusal(Listening(), host=host, origin=origin)
        assert not refusal(Listening(allowed_origins="*"), host=host, origin=origin)
    allowed = Listening(allowed_origins="https://a.example")
    assert not refusal(allowed, host=host, origin="https://a.example")
    assert refusal(allowed, host=host, origin="https://a.example.evil.example")
