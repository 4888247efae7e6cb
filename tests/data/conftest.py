import pytest
from data_helpers import Prepared, save, show


@pytest.fixture
def read(tmp_path):
    return lambda *rows, **mapping: show(save(tmp_path, "rows.jsonl", list(rows)), **mapping)


@pytest.fixture
def prepare(smol, tmp_path):
    return lambda rows, model=smol, **settings: Prepared(tmp_path, model, rows, **settings)
