import pytest

from tests.helpers import MLP, ROOT, train

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_notebook_is_committed_clean_and_runs(tmp_path, path):
    import nbformat  # here, so that the quick tests need not wait for them
    from nbclient import NotebookClient

    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    (tmp_path / "notebooks").mkdir()
    if path != NOTEBOOKS[0]:  # the first meets an empty outputs/, and makes a run
        train(tmp_path / "outputs" / "run", *MLP)
    where = {"metadata": {"path": str(tmp_path / "notebooks")}}
    NotebookClient(notebook, timeout=400, resources=where).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
