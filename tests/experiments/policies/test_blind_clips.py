import pytest

from experiments.policies.blind_clips import read_sheet
from ioi_lightning import InputError


@pytest.mark.parametrize(
    "text",
    [
        "clip,task,success\nclip-a.mp4,Lift it,yes\nclip-b.mp4,Lift it,no\nclip-c.mp4,Lift it,\n",
        "\ufeffMy ratings\r\n\r\nSuccess ;Clip;notes\r\nY;CLIP-A.MP4;sure, I think\r\n;;\r\n0;clip-b;\r\n",
        'clip\ttask\tsuccess\n"clip-b.mp4"\t"a, b"\tFALSE\nclip\ttask\tsuccess\nclip-a.mp4\t\t 1 \nclip-c.mp4\n',
    ],
)
def test_read_sheet_accepts_common_csv_dialects(tmp_path, text):
    (tmp_path / "sheet.csv").write_text(text, encoding="utf-8")
    assert read_sheet(tmp_path / "sheet.csv", {"clip-a", "clip-b", "clip-c"}) == {"clip-a": True, "clip-b": False}


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ("clip-a,,maybe", "line 2.*yes or no"),
        ("clip-z,,yes", "not a clip"),
        ("clip-a,,yes\nclip-a,,no", "both yes and no"),
        ("clip-a,,", "contains no ratings"),
    ],
)
def test_read_sheet_rejects_invalid_rows(tmp_path, rows, expected_message):
    (tmp_path / "sheet.csv").write_text(f"clip,task,success\n{rows}\n")
    with pytest.raises(InputError, match=expected_message):
        read_sheet(tmp_path / "sheet.csv", {"clip-a"})
