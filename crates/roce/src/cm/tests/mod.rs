mod captures;
mod deaths;
mod exchanges;
mod lossy;
mod network;
