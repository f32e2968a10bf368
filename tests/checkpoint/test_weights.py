import copy
import json
import zipfile

import numpy as np
import pytest

import gpuslab
from gpuslab.checkpoint import files
from tests.support import sample
from tests.support.framework import T, theano

pytestmark = [pytest.mark.graph, pytest.mark.any_device]

DATA = sample((8, 4)) / 120
HALF = np.float32(0.5)


def shared(shape, name=None, value=0):
    return theano.shared(np.full(shape, value, "float32"), name)


def layers(names=(None, None), depth=2):
    """Layers of one shape, each with a weight and a bias."""
    return [shared(shape, name, 0.1 * k) for k in range(depth) for shape, name in zip([(4, 4), (4,)], names)]


def values(variables):
    return [np.array(each.get_value()).tolist() for each in variables]


def train(directory, params, frozen=(), velocities=None, more=lambda hidden: [], **options):
    """Two steps with momentum, whose variables have the parameters' names. Gives the checkpoint."""
    hidden = T.constant(DATA)
    for weight, bias in zip([*frozen, *params][::2], [*frozen, *params][1::2]):
        hidden = T.tanh(hidden.dot(weight) + bias)
    velocities = velocities or [shared(each.get_value().shape, each.name) for each in params]
    updates = more(hidden)
    for param, velocity, gradient in zip(params, velocities, T.grad(T.sqr(hidden - 1).sum(), params)):
        step = HALF * velocity - gradient / 64
        updates += [(velocity, step), (param, param + step)]
    function = theano.function([], updates=updates, mode=theano.compile.Mode("py", None))
    function(), function()
    checkpoint = gpuslab.Checkpoint(directory, [function], **options)
    checkpoint.save()
    return checkpoint


def refused(directory, variables, words, **options):
    before = values(variables)
    with pytest.raises(gpuslab.GpuslabError, match=words):
        gpuslab.restore(directory, variables, **options)
    assert values(variables) == before


@pytest.mark.parametrize("names", [(None, None), ("W", "b")])
def test_weights_without_the_optimizer(tmp_path, names):
    train(tmp_path, trained := layers(names))
    gpuslab.restore(tmp_path, reversed(params := layers(names)))
    assert values(params) == values(trained) != values(layers())
    refused(tmp_path, layers(names, 4), "values for 2 .* you gave 4")  # as many as with the velocities
    refused(tmp_path, layers(names)[2:], "nothing tells which.*Pass all 2")
    refused(tmp_path, layers(names, 3), "values for 2 .* you gave 3")
    refused(tmp_path, [*layers(names), shared(5, names[1])], r"values for 0 .*\(5,\).*also has .*\(4,\)")


def test_an_optimizer_that_was_made_first_is_never_taken_for_the_model(tmp_path):
    velocities = layers()
    train(tmp_path, layers(), velocities=velocities)
    refused(tmp_path, layers(), "nothing tells which")


def test_the_optimizers_variables_are_given_only_by_a_name_of_their_own(tmp_path):
    train(tmp_path, layers(("W", "b"), 1), velocities=(velocities := layers(("velocity", None), 1)))
    gpuslab.restore(tmp_path, velocity := shared((4, 4), "velocity"))
    assert values([velocity]) == values(velocities[:1]) != values([shared((4, 4))])
    refused(tmp_path, [shared(4)], "values for 0")  # it may be the bias, without its name


def test_an_optimizer_that_was_made_layer_by_layer(tmp_path):
    made = layers(depth=4)
    train(tmp_path, trained := made[:2] + made[4:6], velocities=made[2:4] + made[6:])
    gpuslab.restore(tmp_path, params := layers())
    assert values(params) == values(trained)


@pytest.mark.parametrize("names", [(None, None), ("W", "b")])
def test_a_frozen_layer_never_gets_a_trained_ones_values(tmp_path, names):
    made, params = layers(names), layers(names)
    train(tmp_path, made[2:], frozen=made[:2])
    for some in (params, params[:2], params[2:]):
        refused(tmp_path, some, "frozen layer.*frozen=, which has 0")
    refused(tmp_path, params[:2], "no variables", frozen=params[:2])
    gpuslab.restore(tmp_path, params, frozen=params[:2])
    assert values(params) == values(made) != values(layers())
    gpuslab.restore(tmp_path, last := layers(names, 1), frozen=params[:2])
    assert values(last) == values(made[2:])


def test_a_frozen_layer_with_names_of_its_own(tmp_path):
    train(tmp_path, trained := layers(depth=1), frozen=layers(("W", "b"), 1))
    refused(tmp_path, layers(("W", "b"), 1), "values for 0 .*frozen=")
    gpuslab.restore(tmp_path, params := layers(depth=1))
    assert values(params) == values(trained)


def test_layers_that_are_copies_of_one(tmp_path):
    first = layers(depth=1)
    train(tmp_path, trained := first + copy.deepcopy(first))
    refused(tmp_path, first := layers(depth=1), "Pass all 2")
    with pytest.warns(gpuslab.GpuslabWarning, match="order of your list"):
        gpuslab.restore(tmp_path, params := first + copy.deepcopy(first))
    assert values(params) == values(trained)


def test_a_state_that_has_taken_the_shape_of_a_weight(tmp_path):
    checkpoint = gpuslab.Checkpoint(tmp_path, [], extra=(trained := [shared(2), shared(4, value=1)]))
    trained[0].set_value(DATA[0])
    checkpoint.save()
    gpuslab.restore(tmp_path, params := [shared(2), shared(4)])
    assert values(params) == values(trained)


def test_averages_that_are_updated_through_clones_in_another_order(tmp_path):
    def as_lasagne_does(hidden):
        clones = [each.clone() for each in averages[::-1]]
        for k, clone in enumerate(clones):
            clone.default_update = HALF * clone + hidden.mean(0) + k
        return [(clone, clone.default_update) for clone in clones] + [(unnamed, unnamed + sum(averages))]

    trained, averages, unnamed = layers(), [shared(4, "mean"), shared(4, "mean")], shared(4)
    train(tmp_path, trained, more=as_lasagne_does)
    gpuslab.restore(tmp_path, params := [*layers(), shared(4, "mean"), shared(4, "mean"), shared(4)])
    assert values(params) == values([*trained, *averages, unnamed])


def test_extra_variables_and_settings(tmp_path):
    rate, count = shared((), "rate", 3), shared((), "count")
    trained, best = layers(("W", "b")), layers()
    train(tmp_path, trained, more=lambda hidden: [(count, count + rate)], extra=best)
    gpuslab.restore(tmp_path, params := [*(shared(each.get_value().shape) for each in best), shared((), "rate")])
    assert values(params) == values([*best, rate])


def test_a_checkpoint_without_roles(tmp_path):
    train(tmp_path / "new", trained := layers())
    name = "checkpoint-00000001.npz"
    with zipfile.ZipFile(tmp_path / "new" / name) as new, zipfile.ZipFile(tmp_path / name, "w") as old:
        for member in new.namelist()[:-1]:
            old.writestr(member, new.read(member))
        manifest = json.loads(new.read("checkpoint.json"))
        del manifest["roles"]
        old.writestr("checkpoint.json", json.dumps(manifest))
    with pytest.warns(gpuslab.GpuslabWarning, match="earlier release"):
        gpuslab.restore(tmp_path, params := layers())
    assert values(params) == values(trained)
    with pytest.warns(gpuslab.GpuslabWarning, match="frozen or the optimizer's"):
        gpuslab.restore(tmp_path, layers(depth=4))
    refused(tmp_path, layers()[1:], "nothing tells which")
    refused(tmp_path, layers(depth=3), "nothing tells which")


def test_the_directory_of_a_running_job_stays_as_it_is(tmp_path):
    checkpoint = train(tmp_path, trained := layers())
    checkpoint.save()
    (tmp_path / "checkpoint-00000002.npz").write_bytes(b"cut off")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.warns(gpuslab.GpuslabWarning, match="damaged"):
        gpuslab.restore(tmp_path, params := layers())
    assert values(params) == values(trained)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    checkpoint.save()


def test_wrong_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        gpuslab.restore(tmp_path / "absent", shared(3))
    assert list(tmp_path.iterdir()) == []
    for wrong in ([np.zeros(3)], shared(3) * 2):
        with pytest.raises(TypeError, match="takes shared variables"):
            gpuslab.restore(tmp_path, wrong)
    with pytest.raises(ValueError, match="no variables"):
        gpuslab.restore(tmp_path, [])


def test_a_large_array_whose_checkpoint_is_pruned_while_it_is_checked(tmp_path, monkeypatch):
    def save_and_open(path, key, open_view=files.open_view):
        if path.name == "checkpoint-00000001.npz":
            checkpoint.save()
        return open_view(path, key)

    checkpoint = train(tmp_path, trained := layers(), keep=1)
    monkeypatch.setattr(files, "_LARGEST_READ", 0)
    monkeypatch.setattr(files, "open_view", save_and_open)
    gpuslab.restore(tmp_path, params := layers())
    assert values(params) == values(trained)


@pytest.mark.parametrize("make", [gpuslab.load, theano.shared])
def test_a_table_whose_checkpoint_is_pruned_meanwhile(tmp_path, monkeypatch, make):
    def read_and_prune(path, read=files.read):
        found = read(path)
        path.unlink()
        return found

    table, squares, ids = gpuslab.load(DATA.copy()), gpuslab.load(np.ones_like(DATA)), T.lvector()
    gradient = T.grad(T.sqr(table[ids]).sum(), table)
    total = squares + gradient**2
    function = theano.function([ids], updates=[(squares, total), (table, table - gradient / T.sqrt(total))])
    function([1, 5])
    gpuslab.Checkpoint(tmp_path, [function]).save()
    monkeypatch.setattr(files, "_LARGEST_READ", 0)
    monkeypatch.setattr(files, "read", read_and_prune)
    gpuslab.restore(tmp_path, restored := make(np.zeros_like(DATA)))
    assert values([restored]) == values([table]) != [DATA.tolist()]
