"""A Unity Catalog volume from outside Databricks, through the Files API."""

from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

from databricks.sdk import WorkspaceClient
from databricks.sdk.errors import NotFound

from clusterproof.programs.storage import Store


class Volume(Store):
    def __init__(self, location: str, client: WorkspaceClient) -> None:
        super().__init__(location.rstrip("/"))
        self._files = client.files

    def files(self) -> dict[str, int]:
        sizes, folders = {}, [self.location]
        while folders:
            with suppress(NotFound):
                for entry in self._files.list_directory_contents(folders.pop()):
                    path = (entry.path or "").rstrip("/")
                    if entry.is_directory:
                        folders.append(path)
                    else:
                        sizes[path[len(self.location) + 1 :]] = entry.file_size or 0
        if not sizes and self.location.count("/") > 4:  # below the volume's root, it may be one file
            with suppress(NotFound):
                return {"": int(self._files.get_metadata(self.location).content_length or 0)}
        return dict(sorted(sizes.items()))

    def open(self, name: str) -> BinaryIO:
        return cast(BinaryIO, self._files.download(self.path(name)).contents)

    def put(self, source: Path, name: str) -> None:
        with source.open("rb") as file:
            self._files.upload(self.path(name), file, overwrite=True)

    def remove(self, name: str) -> None:
        with suppress(NotFound):
            self._files.delete(self.path(name))
