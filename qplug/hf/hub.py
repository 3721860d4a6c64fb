"""Gives a repository on the hub what a folder gets: whole saves, and the files by which they are verified."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HFValidationError

from qplug.checkpoint.export_folder import CONFIGURATIONS
from qplug.checkpoint.manifest import MANIFEST, Manifest, read_manifest
from qplug.checkpoint.ownership import check_replaceable, outdated
from qplug.errors import CheckpointError

# Gives the library's model card for a model or pipeline, a repository, and the options of the push.
MakeCard = Callable[[Any, str, Mapping[str, Any]], Any]


@dataclass(frozen=True)
class Download:
    """What `from_pretrained` has fetched. `root` is the cache's folder of the commit, and has its name."""

    repository: str
    root: Path
    options: Mapping[str, Any]

    @staticmethod
    def find(source: object, options: Mapping[str, Any]) -> Download | None:
        """Look in the cache, without a request, for what a call with these options has loaded."""
        if not isinstance(source, str | os.PathLike) or Path(source).exists():
            return None
        name, where = str(source), {key: options.get(key) for key in ("cache_dir", "revision")}
        for file in (PurePosixPath(options.get("subfolder") or "", each) for each in CONFIGURATIONS):
            with suppress(HFValidationError):
                if isinstance(cached := try_to_load_from_cache(name, str(file), **where), str):
                    return Download(name, Path(cached).parents[len(file.parts) - 1], options)
        return None

    def fetch(self, paths: Iterable[Path]) -> None:
        """Add those of these files that the commit has. Offline, only those in the cache are there."""
        given: Any = {key: self.options.get(key) for key in ("cache_dir", "token", "local_files_only")}
        for path in paths:
            with suppress(EntryNotFoundError):
                name = path.relative_to(self.root).as_posix()
                HfApi().hf_hub_download(self.repository, name, revision=self.root.name, **given)


def push(subject: Any, folder: Path, repository: str, options: Mapping[str, Any], make_card: MakeCard) -> Any:
    """Upload the save in `folder`, and remove the model that it replaces, in one commit.

    The libraries' own upload removes nothing, and an earlier model's files could hide the new one's.
    """
    api, manifest = HfApi(token=options.get("token")), read_manifest(folder)
    revision, home = options.get("revision"), PurePosixPath(options.get("subfolder") or "")
    repository = api.create_repo(repository, private=options.get("private"), exist_ok=True).repo_id
    if revision is not None and not revision.startswith("refs/pr"):
        api.create_branch(repository, branch=revision, exist_ok=True)
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationAdd(str(home / name), folder / name) for name in (*manifest.files, MANIFEST)),
        *(
            CommitOperationDelete(str(home / name))
            for name in sorted(_replaced(api, repository, revision, home, folder, manifest))
        ),
    ]
    if not home.parts:
        card = make_card(subject, repository, options)
        operations.append(CommitOperationAdd("README.md", str(card).encode()))
    return api.create_commit(
        repository,
        operations,
        commit_message=options.get("commit_message") or f"Upload {type(subject).__name__}",
        commit_description=options.get("commit_description"),
        revision=revision,
        create_pr=options.get("create_pr"),
    )


def _replaced(
    api: HfApi, repository: str, revision: str | None, home: PurePosixPath, folder: Path, new: Manifest
) -> set[str]:
    """Put the checks of a folder to a stand-in, with the repository's manifest and its tensors' names."""
    files = map(PurePosixPath, api.list_repo_files(repository, revision=revision))
    with tempfile.TemporaryDirectory(prefix="qplug-") as root:
        for file in files:
            if file.name == MANIFEST:
                api.hf_hub_download(repository, str(file), revision=revision, local_dir=root)
            elif ".safetensors" in file.name:
                Path(root, file).parent.mkdir(parents=True, exist_ok=True)
                Path(root, file).touch()
        try:
            check_replaceable(folder, Path(root, home))
        except CheckpointError as error:
            raise CheckpointError(str(error).replace(root, repository)) from error
        return outdated(new, Path(root, home))
