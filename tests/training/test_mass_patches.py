"""What is drawn into the mass network's patches, and its loss."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage

from lungdet.geometry import ellipsoid
from lungdet.records import Case, Source
from lungdet.training.augment import organs
from lungdet.training.augment.masses import Canvas, draw_mass, draw_opacity
from lungdet.training.augment.stamps import cut_out
from lungdet.training.second_stage.chests import Chest
from lungdet.training.second_stage.masses import MassChest, mass_loss


def chest():
    """Two blocks of lung with a mediastinum of fat between them, over an abdomen, beside the room's air."""
    lungs = np.zeros((60, 48, 48), bool)
    lungs[2:20, 4:44, 14:] = lungs[28:46, 4:44, 14:] = True
    hu = np.where(lungs, -860.0, 40.0)
    hu[20:28, 4:44, 14:], hu[52:] = -100, -1000
    hu[22:26, 10:30] = 40
    return Chest(hu, lungs, hu > -1000, np.diag([-4.0, -4, 4, 1]))


def canvas_of(chest):
    masks = chest.hu, chest.lungs, chest.mediastinum, chest.abdomen, 0 * chest.hu, 0 * chest.hu
    return Canvas(*(torch.tensor(mask).float() for mask in masks), 4.0)


def test_the_mediastinum_lies_between_the_lungs_and_the_abdomen_under_them():
    body = chest()
    assert np.argwhere(body.mediastinum)[[0, -1]].tolist() == [[20, 4, 14], [27, 43, 47]]
    assert body.abdomen.sum() == 2 * 18 * 40 * 14 and not body.abdomen[..., 14:].any()
    surface = MassChest.of(Case(Source("a", Path())), body).surface
    assert surface[(surface[:, :3] == [10, 24, 13]).all(1), 3:] == pytest.approx(np.array([[0, 0, 1]]), abs=0.05)
    assert not (surface[:, :3] == [20, 24, 30]).all(1).any()  # the hilum


@pytest.mark.parametrize("real", [False, True])
def test_a_mass_has_its_diameter_and_is_dense_where_it_is_labelled(real):
    lungs = np.pad(np.ones((40, 40, 40), bool), 4)
    ball = ellipsoid((30, 30, 30), np.full(3, 15), np.full(3, 10))
    stamps = [cut_out(np.where(ball, 30, -850), ball, np.ones(3), np.ones(3))] * real
    diameters = []
    for seed in range(10):
        canvas = canvas_of(Chest(40.0 - 900 * lungs, lungs, lungs, np.eye(4)))
        assert draw_mass(canvas, np.random.default_rng(seed), 60, stamps)
        assert canvas.hu[canvas.mass > 0.9].quantile(0.7) > -100
        assert canvas.mass[~lungs].sum() == 0
        diameters.append(4 * np.cbrt(6 / np.pi * float(canvas.mass.sum())))
    assert np.median(diameters) == pytest.approx(60, rel=0.12)


def test_other_opacities_are_dense_lung_and_no_mass():
    for seed in range(6):
        draw_opacity(canvas := canvas_of(chest()), np.random.default_rng(seed))
        assert canvas.hu[canvas.opacity > 0.9].mean() > -500 and not canvas.mass.any()


def changes(draw, seed=0):
    """The canvas, and where `draw` has changed it."""
    draw(canvas := canvas_of(body := chest()), np.random.default_rng(seed))
    assert not canvas.mass.any() and not canvas.opacity.any()
    return canvas, (canvas.hu - torch.tensor(body.hu)).abs() > 1


@pytest.mark.parametrize("draw", [organs.draw_aorta, organs.draw_arch])
def test_an_aorta_is_a_tube_that_runs_on_out_of_the_lungs(draw):
    canvas, changed = changes(draw)
    taken = changed & torch.tensor(chest().lungs) & (canvas.lungs < 0.1)
    assert changed[..., 14:24].any((0, 1)).all() and taken.any() and canvas.hu[taken].min() > -100


def test_a_fat_pad_takes_the_place_of_lung_with_the_density_of_fat():
    canvas, changed = changes(organs.draw_fat_pad)
    assert -130 < canvas.hu[changed & (canvas.lungs == 0)].median() < -40


@pytest.mark.parametrize(
    ("draw", "place"),
    [(organs.draw_abdomen, "abdomen"), (organs.vary_contrast, "mediastinum"), (organs.thin_mediastinum, "mediastinum")],
)
def test_each_change_stays_in_its_part_of_the_body(draw, place):
    changed = torch.stack([changes(draw, seed)[1] for seed in range(5)]).any(0).numpy()
    assert changed.any() and not changed[~getattr(chest(), place)].any()


def test_an_arm_lies_away_from_the_lungs():
    changed = changes(organs.draw_arm)[1].numpy()
    assert changed[52:].any() and not changed[ndimage.binary_dilation(chest().lungs, iterations=3)].any()


def test_a_false_mass_costs_more_than_the_same_voxels_at_a_true_ones_edge():
    targets = torch.zeros(1, 2, 40, 40, 40)
    targets[..., 5:15, 5:15, 5:15] = 1
    losses = []
    for start in (15, 30):
        logits = 20 * targets - 10
        logits[..., start : start + 2, 5:15, 5:15] = 10
        losses.append(mass_loss(logits, targets))
    assert losses[1] > losses[0] + 0.3
