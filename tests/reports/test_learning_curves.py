from PIL import Image

from prostate_mil.reports.learning_curves import write_curves


def test_write_curves_combines_stages_with_different_columns(tmp_path):
    pirads_path, cspca_path = tmp_path / "pirads.csv", tmp_path / "cspca.csv"
    pirads_path.write_text(
        "epoch,loss,class_loss,attention_loss,validation_loss,kept\n"
        "1,2.0,1.9783149,-1.2e-05,0.5,true\n"
        "2,1.5,1.25,0.125,,false\n"
    )
    cspca_path.write_text("epoch,loss,validation_loss,kept\n1,0.675,0.61,true\n")

    write_curves({(0, 1): pirads_path, (0, 2): cspca_path, (1, 2): cspca_path}, tmp_path)

    assert (tmp_path / "curves.csv").read_text().splitlines() == [
        "member,stage,epoch,loss,class_loss,attention_loss,validation_loss,kept",
        "0,1,1,2.00000,1.97831,-0.00001,0.50000,True",
        "0,1,2,1.50000,1.25000,0.12500,,False",
        "0,2,1,0.67500,,,0.61000,True",
        "1,2,1,0.67500,,,0.61000,True",
    ]
    with Image.open(tmp_path / "curves.png") as plot:
        assert plot.width == 2 * 715  # One panel per stage, not per member.
