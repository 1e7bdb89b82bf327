from benchmarks.gpu_check import data_for, fast_recipes
from cifar_lab import compose
from tests.data import layouts


def test_a_recipe_gets_synthetic_images_where_its_own_data_is_missing(tmp_path, monkeypatch):
    layouts.python(tmp_path / "cifar-10-batches-py", layouts.CLEAN)
    monkeypatch.setenv("CIFAR_LAB_DATA", str(tmp_path))
    names = {r: compose(f"+experiment={r}", *data_for(r)).data.name for r in fast_recipes()}
    assert names.pop("sprint75_cifar100") == "shapes"
    assert set(names.values()) == {"cifar10"}
