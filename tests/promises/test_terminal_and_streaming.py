"""The released functions behind the commands, and the released `StreamedText`, still do their work."""

import json

from hypothesis import given
from hypothesis import strategies as st


def test_the_terminals_functions_train_show_export_and_delete(tuneloft, recipe, tmp_path, capsys):
    from tuneloft import cli
    from tuneloft.terminal import exporting, judging, managing, planning, training

    def printed(function, **arguments):
        capsys.readouterr()
        function(**arguments, as_json=True)
        return json.loads(capsys.readouterr().out)

    assert printed(planning.plan, recipe_file=recipe(), card=None)["status"] == "finished"
    first = printed(training.train, recipe_file=recipe())["id"]
    second = printed(training.clone, name=first, changes=["max_steps=2"])["id"]
    assert printed(managing.show, name=second)["step"] == 2
    assert [run["id"] for run in printed(judging.compare, names=(first, second))["runs"]] == [first, second]
    exporting.export(first, "adapter", None, None, tmp_path / "out", False)
    assert any((tmp_path / "out").iterdir())
    managing.delete(name=second)
    assert [run["id"] for run in printed(cli.runs)] == [first]


def test_streamed_text_takes_any_function_that_decodes():
    from tuneloft.worker.streamed_text import StreamedText

    streamed = StreamedText(decode=lambda ids: bytes(ids).decode(errors="replace"), stops=["!?"], before=b"a")

    assert [*map(streamed.add, "é!".encode()), streamed.rest()] == ["", "é", "", "!"]


@given(st.text("ab é😀", max_size=20), st.lists(st.text("ab é😀", min_size=1, max_size=3), max_size=1))
def test_pieces_add_up_to_the_text_before_a_stop(text, stops):
    from tuneloft.worker.streamed_text import StreamedText

    streamed, pieces = StreamedText(lambda ids: bytes(ids).decode(errors="replace"), stops), []
    for byte in text.encode():
        if not streamed.stopped:
            pieces.append(streamed.add(byte))

    assert "".join(pieces) + streamed.rest() == (text.partition(stops[0])[0] if stops else text)
    assert streamed.stopped == any(stop in text for stop in stops)
