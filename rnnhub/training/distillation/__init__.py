"""Knowledge distillation: training a student on a teacher's outputs (Hinton et al. 2015; Tang et al. 2019)."""
