import nnunet_ext


def test_the_counts_are_those_worked_out_by_hand(workspace):
    cost = nnunet_ext.measure("nestedunet", settings={"network.width": 1}, batch_size=2, passes=1).networks.iloc[0]
    widths = [1, 2, 4, 8, 16]
    # (scale, inputs, outputs) of each pair of 3 x 3 convolutions.
    blocks = [(i, ([3, *widths])[i], widths[i]) for i in range(5)]
    blocks += [(i, widths[i + 1] + j * widths[i], widths[i]) for j in range(1, 5) for i in range(5 - j)]
    weights = [(scale, 9 * outputs * (inputs + outputs)) for scale, inputs, outputs in blocks]
    assert cost["multiply_adds"] == sum(count * (256 >> scale) ** 2 for scale, count in weights) + 2 * 256**2
    assert cost["parameters"] == sum(count for _, count in weights) + sum(4 * each for *_, each in blocks) + 4
    image = 4 * 2 * 3 * 256**2
    assert 2 * image < cost["memory"] < 20 * image and cost["seconds"] > 0
    assert "nnU-Net plans one" in workspace.refusal("measure", "stock")
