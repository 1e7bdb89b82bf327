"""From the data settings to a Dataset."""

import os
from pathlib import Path

from cifar_lab.config.schema import DataConfig
from cifar_lab.data.dataset import Dataset, family_of, make_dataset
from cifar_lab.data.readers.download import download
from cifar_lab.data.readers.names import entries, reading
from cifar_lab.data.readers.sources import Source, choose_source, find_sources, read_source
from cifar_lab.data.shapes import generate_shapes
from cifar_lab.errors import CifarLabError
from cifar_lab.files import cache_folder, user_path

_TITLES = {"cifar10": "CIFAR-10", "cifar100": "CIFAR-100"}


def data_root(config: DataConfig) -> Path:
    root = config.root or os.environ.get("CIFAR_LAB_DATA") or cache_folder()
    return user_path(root).absolute()


def load_dataset(config: DataConfig) -> Dataset:
    if config.name == "shapes":
        if config.root is not None:
            raise CifarLabError(
                "data=shapes is generated, so it would ignore data.root. "
                "To read that copy, add data=cifar10 or data=folder."
            )
        return make_dataset(generate_shapes(config.train_size, config.test_size), origin=None)

    source = _find_or_download(config)
    contents = read_source(source)
    found = source.layout.family if source.layout else family_of(contents.classes)
    if config.name in _TITLES and found not in (None, config.name):
        raise CifarLabError(
            f"data={config.name}, but {source.path} holds {_TITLES[str(found)]}. "
            f"Use data={found}, or another data.root."
        )
    return make_dataset(contents, origin=str(source.path))


def load_again(config: DataConfig, fingerprint: dict[str, str], root: str | None = None) -> Dataset:
    """A run's own data: at `root`, or where the run found it, or in the usual place."""
    if root is None and config.root is not None and Path(config.root).exists():
        root = config.root
    offline = config.download.model_copy(update={"enabled": False})
    try:
        dataset = load_dataset(config.model_copy(update={"root": root, "download": offline}))
        if dataset.fingerprint != fingerprint:
            raise CifarLabError(f"{dataset.origin} holds other images.")
    except CifarLabError as error:
        raise CifarLabError(
            f"Cannot find the run's data; $CIFAR_LAB_DATA can point at a copy. {error}"
        ) from error
    return dataset


def _find_or_download(config: DataConfig) -> Source:
    root = data_root(config)
    with reading(root):
        sources = find_sources(root)
    if config.root is None and config.name in _TITLES:
        # The default folder is shared, so the other CIFAR there does not stand in the way.
        sources = [source for source in sources if source.family in (None, config.name)]
    if sources:
        return choose_source(sources, config.name)

    fetch = config.download
    names_a_file = root.name.lower().endswith((".gz", ".tgz", ".tar", ".zip", ".parquet"))
    if config.name not in _TITLES or names_a_file or not (fetch.enabled and fetch.mirrors):
        state = "holds no data" if root.is_dir() and entries(root) else "is missing or empty"
        raise CifarLabError(
            f"{root} {state}. Point data.root at CIFAR's batches or archive, at Parquet files, "
            "or at a folder with train/ and test/."
        )
    if fetch.md5 is None:
        raise CifarLabError("A download needs its checksum. Set data.download.md5.")
    archive = root / fetch.file
    download(archive, fetch)
    return Source("archive", archive, config.name)
