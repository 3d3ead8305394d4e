"""Credentials, regions and endpoints are found as the clouds' own tools find them. All servers are on loopback."""

import json
import os
import re
import sys

import pytest

from jaxdata import DataError
from jaxdata.store.io import clients
from jaxdata.store.io.location import Location
from tests.servers import file_answer, serving


@pytest.fixture
def aws(tmp_path, monkeypatch):
    """A server whose bucket `far` is in eu-west-1, named as the endpoint in a config file. Yields it and the file."""

    def answer(request):
        if request.path.startswith("/far") and "/eu-west-1/" not in (request.headers["Authorization"] or ""):
            return 301, {"x-amz-bucket-region": "eu-west-1"}, b""
        return file_answer(request, b"data")

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    (tmp_path / "credentials").write_text("[stored]\naws_access_key_id = STORED\naws_secret_access_key = x\n")
    (tmp_path / "login.py").write_text("""print('{"Version": 1, "AccessKeyId": "MADE", "SecretAccessKey": "x"}')""")
    with serving(answer) as server:
        (tmp_path / "config").write_text(
            f"[default]\nendpoint_url = {server.url}\n"
            f"[profile stored]\nendpoint_url = {server.url}\nregion = us-west-2\n"
            f"[profile made]\nendpoint_url = {server.url}\ncredential_process = {sys.executable} {tmp_path}/login.py\n"
        )
        yield server


def signer(request):
    found = re.search(r"Credential=(\w+)/\d+/([\w-]+)/", request.headers["Authorization"] or "")
    return found and found.groups()


@pytest.mark.parametrize(
    ("profile", "expected"), [("stored", ("STORED", "us-west-2")), ("made", ("MADE", "us-east-1")), ("default", None)]
)
def test_a_profile_gives_the_keys_the_region_and_the_endpoint(aws, monkeypatch, profile, expected):
    monkeypatch.setenv("AWS_PROFILE", profile)
    assert Location("s3://near").read("a") == b"data"
    assert list(map(signer, aws.requests)) == [expected]


def test_a_bucket_in_another_region_is_followed_once(aws, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "stored")
    monkeypatch.setenv("AWS_REGION", "ap-south-1")
    assert b"".join(Location("s3://far").read_ranges([("a", n, n + 1) for n in range(4)])) == b"data"
    assert signer(aws.requests[0]) == ("STORED", "ap-south-1")
    aws.requests.clear()
    assert Location("s3://far/other").read("a") == b"data"
    assert list(map(signer, aws.requests)) == [("STORED", "eu-west-1")]


def test_an_unknown_profile_is_named(aws, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    monkeypatch.setenv("AWS_ENDPOINT_URL", aws.url)
    with pytest.raises(DataError, match=r"s3://near/a.*absent"):
        Location("s3://near").read("a")


def test_google_credentials_are_exchanged_for_a_token(tmp_path, monkeypatch):
    def answer(request):
        if request.path == "/token":
            return 200, {}, json.dumps({"access_token": "granted", "expires_in": 3600}).encode()
        if "list-type" in request.query:
            return 200, {}, b"<ListBucketResult/>"
        return file_answer(request, b"data", **{"Last-Modified": "Fri, 01 Jan 2027 00:00:00 GMT"})

    with serving(answer) as server:
        (tmp_path / "subject").write_text("identity")
        account = {
            "type": "external_account",
            "audience": "test",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{server.url}/token",
            "credential_source": {"file": str(tmp_path / "subject")},
        }
        (tmp_path / "account.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
        monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "test")
        monkeypatch.setenv("GOOGLE_BASE_URL", server.url)
        assert clients.locate("gs://bucket")[0].config["base_url"] == server.url
        assert Location("gs://bucket").read("a") == b"data"
        assert Location("gs://bucket").sizes_below() == {}
    assert [request.headers["Authorization"] for request in server.requests[-2:]] == ["Bearer granted"] * 2
