//! A buffer paged to a page store through userfaultfd.
