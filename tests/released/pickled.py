"""The pickles of each release, and the values that they hold."""

import json
import pickle
import re

from tests.released import cases
from tests.released.cases import FOLDER_MARK, RELEASES, STORED

VALUES = {release: json.loads((STORED / release / "values.json").read_text()) for release in RELEASES}
TODAY = "today's code"


def pickle_of(things, folder, made_by):
    if made_by != TODAY:
        cases.write_sources(folder)
        return (STORED / made_by / f"{things.__name__}.pickle").read_bytes().replace(FOLDER_MARK, bytes(folder))
    pickled = pickle.dumps(things(folder), protocol=2)
    assert set(re.findall(rb"c(gpuslab[\w.]*)\n", pickled)) == {b"gpuslab.pickles"}
    return pickled
