import matplotlib

from nnunet_ext.pages.charts import agreement_plots, publish
from nnunet_ext.storage.outputs import OutputFolder


def test_a_chart_does_not_depend_on_the_style_that_other_code_has_set(tmp_path):
    def drawn():
        figure = agreement_plots("slide", {"tumour": ([1, 2, 4], [1.5, 2, 3])})
        return publish(figure, OutputFolder(tmp_path, ["chart.svg"]), "chart.svg")

    plain = drawn()
    with matplotlib.rc_context({"xtick.labelsize": 27, "axes.facecolor": "grey"}):
        assert drawn() == plain
        assert matplotlib.rcParams["xtick.labelsize"] == 27
