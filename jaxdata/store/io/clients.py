"""obstore's clients for S3, GCS and HTTP, with credentials found as each service's own tools find them.

obstore is always given credentials, or told that there are none. Left alone, it would know nothing of AWS profiles,
and would ask a metadata server even where that is turned off.
"""

import base64
import datetime
import functools
import os
import re
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from obstore.store import GCSStore, HTTPStore, S3Store

from jaxdata.configuration import require_storage
from jaxdata.urls import Secrets, is_http, split_secrets, without_secrets

if TYPE_CHECKING:
    import botocore.session

Client = S3Store | GCSStore | HTTPStore

_NO_RETRIES: Any = {"max_retries": 0}
"""obstore's own retries are silent, and do not renew credentials. See `retries`."""
_OPTIONS: Any = {"allow_http": True, "connect_timeout": "10s", "read_timeout": "60s", "timeout": "1day"}
"""A transfer may take as long as it needs, but not fall silent."""
_AS_STORED = {"Accept-Encoding": "gzip"}
"""Without this header, GCS unpacks what was uploaded with `-Z`, and then gives neither its size nor ranges of it."""
_GCS_URL = "https://storage.googleapis.com"
_SETTINGS = ("AWS_", "GOOGLE_", "STORAGE_EMULATOR_", "TENSORSTORE_GCS_", "HF_", "JAXDATA_HTTP_")
_ESCAPED_PATH = re.compile(r".*(%[0-9a-fA-F]{2}|//|/\.\.?(?=/))[^/]*")

_bucket_regions: dict[str, str] = {}
"""The buckets that turned out to be in another region than the configured one."""


def locate(url: str) -> tuple[Client, str]:
    """The client that serves a URL, and the URL's key in it."""
    public, secrets = split_secrets(url)
    require_storage(public)
    scheme, _, rest = public.partition("://")
    host, _, key = rest.partition("/")
    settings = _current_settings()
    if not is_http(public):
        if scheme == "s3":
            return _s3_client(host, _bucket_regions.get(host), settings), key
        return _gcs_client(host, settings), key
    # obstore escapes keys its own way. What is escaped already is part of the client's URL, and is sent as it is.
    escaped = found[0] if (found := _ESCAPED_PATH.match(f"/{key}")) else ""
    base = f"{scheme}://{host}{escaped.replace('#', '%23')}"
    return _http_client(base, secrets, settings), key[len(escaped) :]


def _current_settings() -> object:
    """A client reads these variables once, so they are part of the key under which it is cached."""
    return tuple((name, os.environ[name]) for name in os.environ if name.startswith(_SETTINGS))


@functools.lru_cache(64)
def _http_client(base: str, secrets: Secrets, _settings: object) -> HTTPStore:
    headers = dict(_AS_STORED) if f"{base}/".startswith(f"{_GCS_URL}/") else {}
    if secrets.login:
        login = secrets.login if ":" in secrets.login else f"{secrets.login}:"
        headers["Authorization"] = f"Basic {base64.b64encode(unquote_to_bytes(login)).decode()}"
    elif token := _token_for(base):
        headers["Authorization"] = f"Bearer {token}"
    url = f"{base}?{secrets.query}" if secrets.query else base
    return HTTPStore(url, client_options=_OPTIONS | {"default_headers": headers}, retry_config=_NO_RETRIES)


def _token_for(url: str) -> str | None:
    """A token goes only to the host that it is meant for."""
    scheme, host = urlsplit(url.lower())[:2]
    for entry in os.environ.get("JAXDATA_HTTP_TOKENS", "").split(","):
        named, _, token = entry.strip().partition("=")
        if unquote(named).lower() == host:
            return token
    if (scheme, host) == urlsplit(os.environ.get("HF_ENDPOINT", "https://huggingface.co").lower())[:2]:
        import huggingface_hub

        return huggingface_hub.get_token()
    return None


@functools.lru_cache(64)
def _s3_client(bucket: str, region: str | None, _settings: object) -> S3Store:
    from botocore.configprovider import ConfiguredEndpointProvider

    session = _aws_session()
    configured = os.environ.get("AWS_REGION") or session.get_config_variable("region")
    config: Any = {"region": region or configured or "us-east-1"}
    if endpoint := ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3").provide():
        config["endpoint"] = config["aws_endpoint_url_s3"] = endpoint.rstrip("/")
    credentials = session.get_credentials()

    def current_credentials() -> Any:
        frozen = credentials.get_frozen_credentials()  # botocore renews those with under ten minutes left
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            "expires_at": datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=8),
        }

    if credentials is None:
        config["skip_signature"] = True
    options = _OPTIONS
    if bundle := session.get_config_variable("ca_bundle"):
        with open(bundle, "rb") as file:
            options = options | {"root_certificate": file.read()}
    provider = current_credentials if credentials else None
    return S3Store(
        bucket, config=config, client_options=options, retry_config=_NO_RETRIES, credential_provider=provider
    )


def _aws_session() -> "botocore.session.Session":
    import botocore.session

    return botocore.session.get_session()


def follow_bucket(client: S3Store) -> bool:
    """Asks S3 for the region of a client's bucket. If that is another one, says so, and `locate` uses it from now."""
    from botocore import UNSIGNED, config, exceptions

    bucket, region = client.config["bucket"], client.config["region"]
    limits = config.Config(signature_version=UNSIGNED, connect_timeout=5, read_timeout=5, retries={"max_attempts": 2})
    s3 = _aws_session().create_client("s3", region, config=limits)
    try:
        answer = s3.head_bucket(Bucket=bucket)
    except exceptions.ClientError as refusal:
        answer = refusal.response  # S3 names the region even to those whom it refuses
    found = answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region", region)
    if found != region:
        _bucket_regions[bucket] = found
    return found != region


@functools.lru_cache(64)
def _gcs_client(bucket: str, _settings: object) -> GCSStore:
    arguments: Any = {"client_options": _OPTIONS | {"default_headers": _AS_STORED}, "retry_config": _NO_RETRIES}
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST") or os.environ.get("TENSORSTORE_GCS_HTTP_URL"):
        base_url = emulator.rstrip("/") if "://" in emulator else f"http://{emulator}"
        return GCSStore(bucket, base_url=base_url, bearer_token="emulator", **arguments)
    if private_endpoint := os.environ.get("GOOGLE_BASE_URL"):
        arguments["base_url"] = private_endpoint

    import google.auth.exceptions
    from obstore.auth.google import GoogleCredentialProvider

    try:
        credentials, _ = google.auth.default(["https://www.googleapis.com/auth/devstorage.read_write"])
    except google.auth.exceptions.DefaultCredentialsError:
        if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            raise
        return GCSStore(bucket, skip_signature=True, bearer_token="anonymous", **arguments)
    return GCSStore(bucket, credential_provider=GoogleCredentialProvider(credentials), **arguments)


def list_page(folder: str, token: str | None) -> tuple[dict[str, int], str | None]:
    """One page of the objects below a bucket's folder, as sizes by key below it, and the next page's token. It blocks.

    botocore lists both kinds of bucket, since obstore refuses a whole page over one key such as `a//b`.
    """
    scheme, _, bucket, *path = without_secrets(folder).rstrip("/").split("/")
    prefix = "".join(f"{name}/" for name in path)
    later = {"ContinuationToken": token} if token else {}
    page = _lister(f"{scheme}//{bucket}", _current_settings()).list_objects_v2(Bucket=bucket, Prefix=prefix, **later)
    sizes = {each["Key"].removeprefix(prefix): each["Size"] for each in page.get("Contents", ())}
    return sizes, page.get("NextContinuationToken")


@functools.lru_cache(64)
def _lister(bucket_url: str, _settings: object) -> Any:
    from botocore import UNSIGNED, config

    client: Any = locate(bucket_url)[0]
    session = _aws_session()
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)  # dates parse slowly
    limits = config.Config(connect_timeout=10, read_timeout=60, retries={"total_max_attempts": 1})
    unsigned = limits.merge(config.Config(signature_version=UNSIGNED))
    if isinstance(client, S3Store):
        is_anonymous = client.credential_provider is None
        return session.create_client("s3", client.config["region"], config=unsigned if is_anonymous else limits)

    def authorize(request: Any, **_: Any) -> None:
        if provider := client.credential_provider:
            provider.credentials.before_request(provider.request, request.method, request.url, request.headers)

    by_path = unsigned.merge(config.Config(s3={"addressing_style": "path"}))
    lister = session.create_client("s3", "auto", endpoint_url=client.config.get("base_url", _GCS_URL), config=by_path)
    lister.meta.events.register("before-send", authorize)
    return lister
