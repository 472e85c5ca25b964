//! What all HTTP fetches know about their hosts and the network.

mod robots_txt;
mod site;
mod state;
mod survey;
mod witness;

pub(crate) use robots_txt::{Rules, product};
pub(crate) use site::{RobotsCache, Site, Verdict};
pub(crate) use state::Web;
pub(crate) use survey::is_public_list;
