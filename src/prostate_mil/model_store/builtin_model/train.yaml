# The settings of `make builtin-model`. All others are the defaults.
limits: >-
  The data are from one hospital and one vendor (PROSTATEx), and every man had a reported finding.
  Non-commercial use only (CC BY-NC 4.0).
