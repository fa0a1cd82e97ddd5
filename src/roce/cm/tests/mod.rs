mod captures;
mod exchanges;
mod lossy;
mod network;
