"""The shop's SQLite database. It is filled on first use, with dates counted back from today."""

import atexit
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

_CONTENTS = """
CREATE TABLE customers (customer_id TEXT PRIMARY KEY, tier TEXT, city TEXT, address TEXT, points INTEGER);
INSERT INTO customers VALUES
    ('A2041', 'gold', '杭州', '西湖区示例路 1 号', 1280),
    ('A2042', 'standard', '上海', '浦东新区示例路 2 号', 90),
    ('B1007', 'silver', 'London', '3 Example Street', 455);

CREATE TABLE products (sku TEXT PRIMARY KEY, name TEXT, category TEXT, price REAL);
INSERT INTO products VALUES
    ('K2', '机械键盘 mechanical keyboard', 'electronics', 399),
    ('M5', '无线鼠标 wireless mouse', 'electronics', 129),
    ('H8', '降噪耳机 noise-cancelling headphones', 'electronics', 899),
    ('J3', '防风夹克 windproof jacket', 'clothing', 459),
    ('T1', '保温杯 vacuum flask', 'home', 89);

CREATE TABLE stock (sku TEXT, warehouse TEXT, units INTEGER, last_pickup TEXT);
INSERT INTO stock VALUES
    ('K2', '杭州', 42, '17:00'), ('K2', '广州', 7, '16:00'), ('M5', '杭州', 0, '17:00'), ('M5', '广州', 120, '16:00'),
    ('H8', '杭州', 3, '17:00'), ('J3', '广州', 18, '16:00'), ('T1', '杭州', 260, '17:00');

CREATE TABLE orders (
    order_id TEXT PRIMARY KEY, customer_id TEXT, sku TEXT, quantity INTEGER, total REAL, status TEXT, placed TEXT,
    refunded REAL DEFAULT 0
);
INSERT INTO orders (order_id, customer_id, sku, quantity, total, status, placed) VALUES
    ('O-1001', 'A2041', 'K2', 1, 399, 'completed', date('now', '-26 days')),
    ('O-1002', 'A2041', 'T1', 2, 178, 'shipped', date('now', '-3 days')),
    ('O-1003', 'A2041', 'H8', 1, 899, 'pending', date('now')),
    ('O-1004', 'A2042', 'M5', 3, 387, 'completed', date('now', '-12 days')),
    ('O-1005', 'B1007', 'J3', 1, 459, 'shipped', date('now', '-5 days'));

CREATE TABLE scans (order_id TEXT, day TEXT, event TEXT);
INSERT INTO scans VALUES
    ('O-1001', date('now', '-24 days'), 'delivered'),
    ('O-1002', date('now', '-2 days'), 'picked up'), ('O-1002', date('now'), 'out for delivery'),
    ('O-1004', date('now', '-9 days'), 'delivered'), ('O-1005', date('now', '-4 days'), 'in customs');

CREATE TABLE reviews (sku TEXT, stars INTEGER, comment TEXT);
INSERT INTO reviews VALUES ('K2', 5, '手感很好'), ('K2', 3, 'Louder than expected'), ('H8', 4, '降噪不错');

CREATE TABLE coupons (code TEXT PRIMARY KEY, percent_off INTEGER, expires TEXT);
INSERT INTO coupons VALUES ('WELCOME10', 10, date('now', '+60 days')), ('SPRING20', 20, date('now', '-30 days'));

CREATE TABLE tickets (ticket_id INTEGER PRIMARY KEY, customer_id TEXT, problem TEXT, urgency TEXT);

CREATE TABLE forecasts (city TEXT, days_ahead INTEGER, sky TEXT, low INTEGER, high INTEGER);
INSERT INTO forecasts VALUES
    ('杭州 Hangzhou', 0, 'cloudy', 9, 16), ('杭州 Hangzhou', 1, 'rain', 7, 12), ('杭州 Hangzhou', 2, 'windy', 3, 9),
    ('上海 Shanghai', 0, 'sunny', 10, 17), ('上海 Shanghai', 1, 'cloudy', 9, 15), ('上海 Shanghai', 2, 'rain', 6, 11),
    ('北京 Beijing', 0, 'sunny', -4, 5), ('北京 Beijing', 1, 'sunny', -5, 3), ('北京 Beijing', 2, 'snow', -8, 0);

CREATE TABLE flights (flight TEXT, origin TEXT, destination TEXT, departs TEXT, economy REAL, business REAL);
INSERT INTO flights VALUES
    ('XX101', '北京 Beijing', '杭州 Hangzhou', '08:10', 860, 2400),
    ('XX102', '杭州 Hangzhou', '北京 Beijing', '13:40', 910, 2550),
    ('XX201', '北京 Beijing', '上海 Shanghai', '09:00', 780, 2200);

CREATE TABLE rates (currency TEXT PRIMARY KEY, in_cny REAL);
INSERT INTO rates VALUES ('CNY', 1), ('USD', 7.1), ('EUR', 7.8), ('GBP', 9.2), ('JPY', 0.047);
"""


@contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(_path())) as database, database:
        database.row_factory = sqlite3.Row
        database.execute("BEGIN IMMEDIATE")
        if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            for statement in _CONTENTS.split(";"):
                database.execute(statement)
        yield database


def rows(query: str, *values: object) -> list[dict]:
    with transaction() as database:
        return [dict(row) for row in database.execute(query, values)]


def _path() -> Path:
    """Each run has a fresh shop, unless SHOP_DB names a file to keep it in."""
    return Path(os.environ.get("SHOP_DB") or _scratch_folder() / "shop.db")


@cache
def _scratch_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="shop-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
