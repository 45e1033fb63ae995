"""Records a run's steps where their providers can, and replays them."""
