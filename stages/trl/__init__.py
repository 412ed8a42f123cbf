"""Any of TRL's trainers as a stage. It runs whole and unpatched, under accelerate."""
