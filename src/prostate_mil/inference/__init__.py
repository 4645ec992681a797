"""From one `PreparedStudy` to one `Prediction`."""
