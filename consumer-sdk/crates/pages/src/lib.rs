//! Keeps pages in leased slabs through the loss of producers.
