import torch

from stereo_accel.losses import AdversarialLoss, UNetDiscriminator, adversarial


def test_the_discriminator_has_the_published_size_and_takes_any_crop():
    discriminator = UNetDiscriminator()
    assert sum(weight.numel() for weight in discriminator.parameters()) == 4_383_234
    cells, pixels = discriminator(torch.rand(1, 2, 3, 20, 27))
    assert cells.shape == (1, 1, 2, 3) and pixels.shape == (1, 1, 20, 27)


def test_the_two_losses_pull_in_opposite_directions_and_reach_only_their_own_side():
    loss = AdversarialLoss()
    output, target = torch.zeros(1, 2, 3, 8, 8, requires_grad=True), torch.rand(1, 2, 3, 8, 8)
    before = loss.generator_loss(output, target)
    before.backward()
    assert output.grad.any() and all(weight.grad is None for weight in loss.parameters())

    output.grad, optimiser, history = None, torch.optim.Adam(loss.parameters(), 1e-4), []
    for _ in range(5):
        optimiser.zero_grad()
        history.append(loss(output, target))
        history[-1].backward()
        optimiser.step()
    assert output.grad is None
    assert history[-1] < history[0] and loss.generator_loss(output, target) > before


def test_cutmix_reaches_the_discriminators_gradient(monkeypatch):
    loss, (output, target) = AdversarialLoss().eval(), torch.rand(2, 1, 2, 3, 16, 16)

    def gradient(probability):
        monkeypatch.setattr(adversarial, "_CUTMIX_PROBABILITY", probability)
        torch.manual_seed(0)
        return torch.autograd.grad(loss(output, target), loss.discriminator.first.weight)[0]

    assert not torch.equal(gradient(0), gradient(1))


def test_cutmix_boxes_are_boxes_of_many_sizes():
    boxes = [adversarial.cutmix_box(12, 20, torch.device("cpu")) for _ in range(20)]
    assert all(torch.equal(box, box.any(1)[:, None] & box.any(0)) for box in boxes)
    assert len({box.sum().item() for box in boxes}) > 10
