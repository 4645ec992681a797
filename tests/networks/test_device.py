from prostate_mil.networks.device import DeviceConfig


def test_select_avoids_emulated_bfloat16(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert DeviceConfig.select("cpu").precision == "float32"
