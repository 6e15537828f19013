"""From a path that the user typed to a store, and from a store's errors to ours."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from clusterproof.data.access import refused
from clusterproof.errors import BadInput, ClusterproofError, CouldNotCheck, require_extra
from clusterproof.programs import storage

_FORMS = "Give a folder, /Volumes/CATALOG/SCHEMA/VOLUME/..., s3://BUCKET/... or abfss://CONTAINER@HOST/..."


def refuse_credentials(location: str) -> None:
    """A path is repeated in reports and logs, so it must hold no secret."""
    # A secret key may hold slashes. Before an @, abfss:// has its container, but s3:// has nothing of its own.
    if re.search(r"(?i)\w:/+([^/]*(:|%3A).*@|.*\?)|s3[an]?:/+[^/]*[:@]", location):
        hint = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AZURE_STORAGE_SAS_TOKEN, instead."
        raise BadInput("a storage URL may hold neither a password nor a query", hint)


def open_location(location: str, profile: str | None = None) -> storage.Store:
    """A store for `location`. With a Databricks `profile`, a volume is reached through its workspace."""
    refuse_credentials(location)
    if not location or re.fullmatch(r"\w+:/*", location):
        raise BadInput(f"{location!r} names no place", _FORMS)
    if profile and location.removeprefix("dbfs:").startswith("/Volumes/"):
        from clusterproof.data.connection import connect
        from clusterproof.data.volume import Volume

        return Volume(location.removeprefix("dbfs:"), connect(profile=profile))
    if driver := storage.DRIVERS.get(location.partition("://")[0] if "://" in location else ""):
        require_extra("data", "fsspec", driver)
    with storage_errors(location):
        return storage.open_store(location)


@contextmanager
def storage_errors(location: str) -> Iterator[None]:
    """Each storage library has errors of its own, so all are caught."""
    try:
        yield
    except ClusterproofError:
        raise
    except storage.UnknownScheme as error:
        raise BadInput(str(error), _FORMS) from None
    except storage.NotAPath as error:
        raise BadInput(str(error), "From outside Databricks, reach a volume with --databricks PROFILE.") from None
    except Exception as error:
        failure = storage.failure(error)
        finding = refused(location, [{"operation": "use", "error": failure}])[0]
        hint = "Check the path, the credentials and the free space." if finding.cause == "unknown" else finding.fix
        raise CouldNotCheck(f"{location}: {failure['message'] or failure['type']}", hint) from error
