import base64
import html.parser
import io

import matplotlib.image
import numpy as np
import pytest

import gaugehmc as gh
from manifolds import SU, Sphere

HOSTILE = '<script>alert("$\\frac$ & {{ 1 }}")</script>'


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.pictures = set(), "", {}
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        assert "href" not in attributes
        if "src" in attributes:
            png = base64.b64decode(
                attributes["src"].removeprefix("data:image/png;base64,"), validate=True
            )
            self.pictures[attributes["alt"]] = matplotlib.image.imread(io.BytesIO(png))

    def handle_data(self, data):
        self.text += data


def test_a_report_is_one_page_with_every_section_and_users_names_as_text(tmp_path, command):
    theory = gh.GaugeTheory((4, 2, 2, 4), SU(2), [gh.Wilson(1.0), gh.Wilson(1.1)])
    measure = ["polyakov_re", gh.Flow(0.5, every=3, reference=0.03), gh.WilsonLoops(2, 2, every=2)]
    own = {HOSTILE: lambda u: u[0, 0, 0, 0, 0, 0, 0].real}
    run = gh.sample(theory, draws=40, chains=2, seed=1, measure=measure, observables=own, out="a")
    assert command("report", "a")[:2] == (0, "a/report.html\n")
    page = Page(tmp_path / "a/report.html")
    assert not page.tags & {"script", "link"}
    for words in (HOSTILE, str(run.estimate("t0")), "Wilson(beta=1.1)", "RMS force", "too short"):
        assert words in page.text
    assert list(page.pictures) == [
        "Histories",
        "ΔH and acceptance",
        "Autocorrelation",
        "Flow",
        "Topology",
        "Wilson loops",
    ]
    assert all((np.ptp(x[..., :3], axis=-1) > 0.2).any() for x in page.pictures.values())
    assert gh.sample(
        theory, draws=41, chains=2, measure=measure, observables=own, out="a"
    ).is_finished


SMALL = gh.GaugeTheory((2, 2), SU(2), gh.Wilson(1.0))


@pytest.mark.parametrize(
    ("options", "sections"),
    [
        ({"target": gh.Target(Sphere(3), lambda q: q[0]), "draws": 50}, 3),
        (
            {
                "target": SMALL,
                "draws": 1,
                "method": gh.HeatBath(),
                "measure": gh.Flow(0.1, every=2),
            },
            1,
        ),
        ({"target": SMALL, "draws": 20, "method": gh.HMC(steps=1, length=1e200)}, 2),
        ({"target": SMALL, "draws": 20, "wall_time": 1e-9}, 0),
    ],
)
def test_any_run_has_a_report(options, sections, tmp_path):
    assert (
        len(Page(gh.report(gh.sample(**options, seed=1), tmp_path / "a.html")).pictures) == sections
    )


def test_a_report_names_a_directory_that_is_missing(tmp_path):
    with pytest.raises(gh.InputError, match=r"there is no directory .*plots$"):
        gh.report(gh.sample(SMALL, draws=1, warmup=0, seed=1), tmp_path / "plots/a.html")


def test_a_report_never_replaces_a_file_of_the_run(tmp_path):
    gh.sample(SMALL, draws=1, warmup=0, out=tmp_path)
    with pytest.raises(gh.InputError, match="html"):
        gh.report(tmp_path, tmp_path / "manifest.json")
