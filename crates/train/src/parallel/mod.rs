//! Collectives and layers for a model that is split over ranks.
