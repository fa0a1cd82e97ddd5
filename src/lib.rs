#![doc = include_str!("api/tutorial.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![warn(missing_docs, rustdoc::private_intra_doc_links)]

mod api;

pub use api::*;
