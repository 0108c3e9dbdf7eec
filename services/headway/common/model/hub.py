"""Downloads from the Hugging Face hub, into its library's cache."""

import fcntl
import gc
import os
from contextlib import suppress
from pathlib import Path

from headway.common.errors import HeadwayError, first_line


def download(model: str, revision: str, patterns: list[str], *, progress: bool) -> Path:
    """The snapshot's folder, which is named after its commit."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub
    from huggingface_hub import constants, errors
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    huggingface_hub.logging.set_verbosity_error()
    if not progress:
        disable_progress_bars()
    try:
        _remove_abandoned(Path(constants.HF_HUB_CACHE), model)
        folder = huggingface_hub.snapshot_download(
            model, revision=revision, allow_patterns=patterns
        )
        return Path(folder)
    except errors.RevisionNotFoundError:
        raise HeadwayError(
            f"model {model!r} has no branch, tag or commit {revision!r} (--revision)"
        ) from None
    except errors.GatedRepoError:
        raise HeadwayError(
            f"model {model!r} is gated: accept its terms on Hugging Face and set HF_TOKEN"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise HeadwayError(
            f"model {model!r} is neither a folder nor a model on Hugging Face "
            "(check the spelling; a private model needs HF_TOKEN)"
        ) from None
    except Exception as error:  # The network, the disk and the hub each raise their own kinds.
        raise HeadwayError(
            f"model {model!r} is not a folder, and downloading it failed: {first_line(error)}"
        ) from None
    finally:
        gc.collect()  # The hub leaves its bars open, and they would run into the next lines.
        if not progress:
            enable_progress_bars()


def _remove_abandoned(cache: Path, model: str) -> None:
    """The library neither resumes nor removes the part of a file that a killed process leaves.

    A download that is still going on holds its file's lock.
    """
    repository = f"models--{model.replace('/', '--')}"
    parts = []
    with suppress(OSError):
        parts = list((cache / repository / "blobs").glob("*.incomplete"))
    for part in parts:
        lock = cache / ".locks" / repository / f"{part.name.partition('.')[0]}.lock"
        with suppress(OSError):  # It is held, or the cache is read-only.
            lock.parent.mkdir(parents=True, exist_ok=True)
            with lock.open("a") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                part.unlink()
