import base64
import os
import pathlib

import nbclient
import nbformat
import pytest

ROOT = pathlib.Path(__file__).parents[1]
DOWNLOADS = pytest.mark.pretrained
NOTEBOOKS = [
    pytest.param(path, id=path.stem, marks=[DOWNLOADS] * ("hf_hub_download" in path.read_text()))
    for path in sorted(ROOT.glob("examples/*.ipynb"))
]


@pytest.mark.once
@pytest.mark.parametrize("path", NOTEBOOKS)
def test_a_notebook_runs_and_draws(path, tmp_path, monkeypatch):
    """Its figures are left in the temporary folder, to look at."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("PIP_NO_INDEX", "1")  # With everything present, it must install nothing.
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    figures = [out.data["image/png"] for out in outputs if "image/png" in out.get("data", {})]
    for number, figure in enumerate(figures):
        (tmp_path / f"{number}.png").write_bytes(base64.b64decode(figure))
    nbformat.write(notebook, tmp_path / path.name)
    assert len(figures) == path.read_text().count("plt.show()") > 0
    assert not [out.text for out in outputs if "UserWarning" in out.get("text", "")]
