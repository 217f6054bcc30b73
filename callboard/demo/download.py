"""A script that downloads the model's files into a folder, and prints why if it cannot.

It runs in a process of its own because Hugging Face's client takes its settings, telemetry among them,
from the environment as it is imported, and the user's process is not ours to configure.
"""

import errno
import os
import sys

REPOSITORY = "ibm-granite/granite-4.0-350m"
# The converter knows this one model, so the publisher's later changes must not reach it.
REVISION = "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2"
SMALL_FILES = ("config.json", "chat_template.jinja", "tokenizer.json")
TENSORS = "model.safetensors"

CANNOT_WRITE = 3
"""The exit status when the disk is at fault, not the network."""


def download(folder: str) -> None:
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_VERBOSITY="error")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    def fetch(name: str) -> None:
        # The model is public, so the user's token stays at home.
        hf_hub_download(REPOSITORY, name, revision=REVISION, local_dir=folder, token=False)

    with disable_progress_bars():
        for name in SMALL_FILES:
            fetch(name)
    fetch(TENSORS)


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error


if __name__ == "__main__":
    try:
        download(sys.argv[1])
    except Exception as error:
        cause = _first_cause(error)
        print((str(cause).strip() or type(cause).__name__).splitlines()[0])
        full = getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        sys.exit(CANNOT_WRITE if full else 1)
