BEGIN TRANSACTION;
CREATE TABLE reach_allowed (
	tool TEXT NOT NULL, 
	fingerprint TEXT NOT NULL, 
	decided_by TEXT, 
	decided_at DOUBLE NOT NULL, 
	PRIMARY KEY (tool)
);
INSERT INTO "reach_allowed" VALUES('delete','9b6a0094a8101c46222dc6ce5061a4ff255084fcf1d4e50135612eb0947984a7','owner',1.79824192182322359087e+09);
CREATE TABLE reach_breakers (
	tool TEXT NOT NULL, 
	failures INTEGER NOT NULL, 
	open_until DOUBLE, 
	PRIMARY KEY (tool)
);
CREATE TABLE reach_calls (
	id TEXT NOT NULL, 
	user_id TEXT NOT NULL, 
	conversation TEXT NOT NULL, 
	context TEXT NOT NULL, 
	tool TEXT NOT NULL, 
	fingerprint TEXT NOT NULL, 
	arguments TEXT NOT NULL, 
	digest TEXT NOT NULL, 
	status TEXT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	expires_at DOUBLE, 
	decided_at DOUBLE, 
	ended_at DOUBLE, 
	decided_by TEXT, 
	runner TEXT, 
	text TEXT, 
	value TEXT, 
	result_id TEXT, repeatable BOOLEAN DEFAULT 0 NOT NULL, is_job BOOLEAN DEFAULT 0 NOT NULL, cancel_asked BOOLEAN DEFAULT 0 NOT NULL, resolved_by TEXT, progress TEXT, late BOOLEAN DEFAULT 0 NOT NULL, workers_lost INTEGER DEFAULT '0' NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "reach_calls" VALUES('c_873b40398deda41c','u1','c','{"user": "u1", "scopes": [], "data": {}}','pay','ef3beb3de516dc437a5cfb357b73bef2abe5a6b1a6e5b3d07fae2e710417b8bf','{"n": 1}','951eecb68c9d3aeaa06982cad3d3c7399c46c6132873064ff834fff692efc40f','needs_approval',1.79824192176297855379e+09,1.17982419217629547116e+10,NULL,NULL,NULL,NULL,'pay has not run: it needs a person''s approval (id c_873b40398deda41c). Tell the user what is waiting. Do not call it again, and do not say that it is done.',NULL,NULL,0,0,0,NULL,NULL,0,0);
INSERT INTO "reach_calls" VALUES('c_39229dd22d2a4060','','','{"user": null, "scopes": [], "data": {}}','delete','9b6a0094a8101c46222dc6ce5061a4ff255084fcf1d4e50135612eb0947984a7','{"n": 1}','489c54393256a935f05a6c11cec38312a5c289077a7ff23f6e814f202f257213','ok',1.79824192179459548001e+09,1.17982419217945728301e+10,1.79824192181020569799e+09,1.79824192182768559456e+09,'owner','9763c37343de1f44','1','1',NULL,0,0,0,NULL,NULL,0,0);
INSERT INTO "reach_calls" VALUES('c_371e23150cc8efc4','u1','c','{"user": "u1", "scopes": [], "data": {}}','get_rows','5c779346ab45a2f9ac236c22d55da038f3576d68966c1c8008e55111c2f7afa0','{"n": 200}','9b9e60edb8ccb490ca5e07d65c955fe3fe1b898be62075b58059baa1427666b5','ok',1.79824192183338475228e+09,NULL,NULL,1.79824192186027669903e+09,NULL,'9763c37343de1f44','[0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23]
[Page 1: items 1-24 of 200. For more, call read_result(result_id="r_5c9d66f1e7", page=2).]','[0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31,32,33,34,35,36,37,38,39,40,41,42,43,44,45,46,47,48,49,50,51,52,53,54,55,56,57,58,59,60,61,62,63,64,65,66,67,68,69,70,71,72,73,74,75,76,77,78,79,80,81,82,83,84,85,86,87,88,89,90,91,92,93,94,95,96,97,98,99,100,101,102,103,104,105,106,107,108,109,110,111,112,113,114,115,116,117,118,119,120,121,122,123,124,125,126,127,128,129,130,131,132,133,134,135,136,137,138,139,140,141,142,143,144,145,146,147,148,149,150,151,152,153,154,155,156,157,158,159,160,161,162,163,164,165,166,167,168,169,170,171,172,173,174,175,176,177,178,179,180,181,182,183,184,185,186,187,188,189,190,191,192,193,194,195,196,197,198,199]','r_5c9d66f1e7',1,1,0,NULL,'',0,0);
INSERT INTO "reach_calls" VALUES('c_5c43ec3330638aba','','p_7abf40273cc0f952/1.1','{"user": null, "scopes": [], "data": {}}','create','6a34deefe260604d5f6313664e2c7046cec7ff631eee081779123992984523b2','{"n": 2}','bdc32b5f57b4ac32e501840cca5ef92094fdacb9d56ccac4cab652666a45f45f','ok',1.79824192208897352214e+09,NULL,NULL,1.79824192209127497674e+09,NULL,'9763c37343de1f44','2','2',NULL,0,0,0,NULL,NULL,0,0);
INSERT INTO "reach_calls" VALUES('c_c8c2df6d9f51e45e','','p_7abf40273cc0f952/2.1','{"user": null, "scopes": [], "data": {}}','pay','ef3beb3de516dc437a5cfb357b73bef2abe5a6b1a6e5b3d07fae2e710417b8bf','{"n": 2}','c6bae25cbd03db8a9d651a016ffd997d2f824c35a992ca6671d0fb5d4f295247','needs_approval',1798241922.10522,1.17982419221052017214e+10,NULL,NULL,NULL,NULL,'pay has not run: it needs a person''s approval (id c_c8c2df6d9f51e45e). Tell the user what is waiting. Do not call it again, and do not say that it is done.',NULL,NULL,0,0,0,NULL,NULL,0,0);
INSERT INTO "reach_calls" VALUES('c_ce1d86cbd1b30954','u1','c','{"user": "u1", "scopes": [], "data": {}}','create','6a34deefe260604d5f6313664e2c7046cec7ff631eee081779123992984523b2','{"n": 3}','3af93607583fc089b45a181516e77634d938ace573ed9fac5a26859b3286ccad','unknown',1.79824192212427735326e+09,NULL,NULL,1.79824192213306498526e+09,NULL,'9763c37343de1f44','create timed out. It may have happened, or may still. Do not call it again. Tell the user that someone has to check.','null',NULL,0,0,0,NULL,NULL,0,0);
CREATE TABLE reach_event_blocks (
	last_number BIGINT NOT NULL, 
	first_at DOUBLE NOT NULL, 
	last_at DOUBLE NOT NULL, 
	tools TEXT NOT NULL, 
	facts BLOB NOT NULL, 
	PRIMARY KEY (last_number)
);
INSERT INTO "reach_event_blocks" VALUES(3,1798316258.20902,1.79831625821688342089e+09,'["get_weather", "get_stock"]',X'95608D3808CCDA4100000000000000000695608D3808CCDA4100000000000000000895608D3808CCDA41000000000100000008A9CE8D3808CCDA410000000000000000046BE18D3808CCDA4152B87E3F0000000000');
INSERT INTO "reach_event_blocks" VALUES(6,1.79831625824261689189e+09,1.79831625824653816222e+09,'["get_weather", "get_stock"]',X'09878F3808CCDA4100000000000000000609878F3808CCDA4100000000000000000809878F3808CCDA41000000000100000008A7B38F3808CCDA4100000000010000000448C78F3808CCDA41A69B843F0100000000');
CREATE TABLE reach_events (
	number INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	at DOUBLE NOT NULL, 
	kind TEXT NOT NULL, 
	user_id TEXT NOT NULL, 
	conversation TEXT NOT NULL, 
	tool TEXT NOT NULL, 
	status TEXT NOT NULL, 
	data TEXT NOT NULL
);
INSERT INTO "reach_events" VALUES(1,1798316258.20902,'route','','e','get_weather','','{"query": "the weather today", "shown": ["get_weather", "get_stock"], "shrunk": [], "left_out": [], "candidates": {"get_weather": 0.6933, "get_stock": 0.0387}, "tokens": 69, "tokens_saved": 0, "ms": 521.374}');
INSERT INTO "reach_events" VALUES(2,1.79831625821573853497e+09,'hit','','e','get_weather','','{}');
INSERT INTO "reach_events" VALUES(3,1.79831625821688342089e+09,'call','','e','get_weather','ok','{"arguments": {}, "text": "rain", "ms": 0.995, "retries": 0}');
INSERT INTO "reach_events" VALUES(4,1.79831625824261689189e+09,'route','','e','get_weather','','{"query": "the weather in \u4e0a\u6d77", "shown": ["get_weather", "get_stock"], "shrunk": [], "left_out": [], "candidates": {"get_weather": 0.6465, "get_stock": 0.0405}, "tokens": 69, "tokens_saved": 0, "ms": 2.387}');
INSERT INTO "reach_events" VALUES(5,1798316258.24534,'hit','','e','get_stock','','{}');
INSERT INTO "reach_events" VALUES(6,1.79831625824653816222e+09,'call','','e','get_stock','ok','{"arguments": {}, "text": "3", "ms": 1.036, "retries": 0}');
CREATE TABLE reach_examples (
	number INTEGER NOT NULL, 
	tool TEXT NOT NULL, 
	user_id TEXT NOT NULL, 
	"query" TEXT NOT NULL, 
	source TEXT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	encoder TEXT, 
	vector BLOB, 
	PRIMARY KEY (number)
);
INSERT INTO "reach_examples" VALUES(1,'pay','','结账','taught',1.79824192178132867808e+09,NULL,NULL);
CREATE TABLE reach_floors (
	user_id TEXT NOT NULL, 
	conversation TEXT NOT NULL, 
	claim TEXT NOT NULL, 
	PRIMARY KEY (user_id, conversation)
);
CREATE TABLE reach_messages (
	number INTEGER NOT NULL, 
	user_id TEXT NOT NULL, 
	conversation TEXT NOT NULL, 
	body TEXT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	PRIMARY KEY (number)
);
INSERT INTO "reach_messages" VALUES(1,'u1','c','{"role": "user", "text": "\u4ed8\u6b3e"}',1.79824192174066781993e+09);
INSERT INTO "reach_messages" VALUES(2,'u1','c','{"role": "assistant", "calls": [{"id": "call_99889c3baa36ea57935fe79a", "name": "pay", "arguments": "{\"n\": 1}"}]}',1.79824192174066781993e+09);
INSERT INTO "reach_messages" VALUES(3,'u1','c','{"role": "tool", "text": "pay has not run: it needs a person''s approval (id c_873b40398deda41c). Tell the user what is waiting. Do not call it again, and do not say that it is done.", "answers": "call_99889c3baa36ea57935fe79a", "awaits": "c_873b40398deda41c"}',1.79824192177209758757e+09);
INSERT INTO "reach_messages" VALUES(4,'u1','c','{"role": "assistant", "text": "\u7b49\u5f85\u5ba1\u6279\u3002"}',1.79824192177422189711e+09);
CREATE TABLE reach_pins (
	tool TEXT NOT NULL, 
	server TEXT NOT NULL, 
	accepted TEXT NOT NULL, 
	offered TEXT, 
	decided_by TEXT, 
	decided_at DOUBLE NOT NULL, 
	PRIMARY KEY (tool)
);
INSERT INTO "reach_pins" VALUES('s__a','s','{"description": "Adds.", "idempotent": false, "parameters": {"type": "object"}, "risk": "low"}','{"description": "Subtracts.", "idempotent": false, "parameters": {"type": "object"}, "risk": "low"}',NULL,1.79831625744304537777e+09);
CREATE TABLE reach_receipts (
	approval TEXT NOT NULL, 
	call_id TEXT NOT NULL, 
	PRIMARY KEY (approval)
);
INSERT INTO "reach_receipts" VALUES('given-elsewhere','c_39229dd22d2a4060');
CREATE TABLE reach_results (
	number INTEGER NOT NULL, 
	id TEXT NOT NULL, 
	size BIGINT NOT NULL, 
	user_id TEXT NOT NULL, 
	conversation TEXT NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (number), 
	UNIQUE (id)
);
INSERT INTO "reach_results" VALUES(1,'r_5c9d66f1e7',771,'u1','c','{"body": "", "page_tokens": 50, "opening": "[", "closing": "]", "clipped": false}
0
1
2
3
4
5
6
7
8
9
10
11
12
13
14
15
16
17
18
19
20
21
22
23
24
25
26
27
28
29
30
31
32
33
34
35
36
37
38
39
40
41
42
43
44
45
46
47
48
49
50
51
52
53
54
55
56
57
58
59
60
61
62
63
64
65
66
67
68
69
70
71
72
73
74
75
76
77
78
79
80
81
82
83
84
85
86
87
88
89
90
91
92
93
94
95
96
97
98
99
100
101
102
103
104
105
106
107
108
109
110
111
112
113
114
115
116
117
118
119
120
121
122
123
124
125
126
127
128
129
130
131
132
133
134
135
136
137
138
139
140
141
142
143
144
145
146
147
148
149
150
151
152
153
154
155
156
157
158
159
160
161
162
163
164
165
166
167
168
169
170
171
172
173
174
175
176
177
178
179
180
181
182
183
184
185
186
187
188
189
190
191
192
193
194
195
196
197
198
199');
CREATE TABLE reach_runs (
	id TEXT NOT NULL, 
	user_id TEXT NOT NULL, 
	conversation TEXT NOT NULL, 
	context TEXT NOT NULL, 
	digest TEXT NOT NULL, 
	body TEXT NOT NULL, 
	status TEXT NOT NULL, 
	runner TEXT, 
	created_at DOUBLE NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "reach_runs" VALUES('p_7abf40273cc0f952','','default','{"user": null, "scopes": [], "data": {}}','5150d655159a16fb67b213e4003548dd601b85387c2e57a3c9bdfa2ff0e3637f','{"goal": "", "variables": {}}','needs_approval',NULL,1.79824192205995321276e+09);
CREATE TABLE reach_starts (
	tool TEXT NOT NULL, 
	at DOUBLE NOT NULL
);
CREATE TABLE reach_steps (
	run_id TEXT NOT NULL, 
	number INTEGER NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (run_id, number)
);
INSERT INTO "reach_steps" VALUES('p_7abf40273cc0f952',1,'{"number": 1, "step": {"tool": "create", "arguments": {"n": 2}, "save_as": "a"}, "draft": 0, "attempt": 1, "replaced": false, "outcome": {"status": "ok", "text": "2", "value": 2, "id": null, "name": "create", "arguments": {"n": 2}, "result_id": null}}');
INSERT INTO "reach_steps" VALUES('p_7abf40273cc0f952',2,'{"number": 2, "step": {"tool": "pay", "arguments": {"n": "{{a}}"}, "save_as": "b"}, "draft": 0, "attempt": 1, "replaced": false, "outcome": {"status": "needs_approval", "text": "pay has not run: it needs a person''s approval (id c_c8c2df6d9f51e45e). Tell the user what is waiting. Do not call it again, and do not say that it is done.", "value": null, "id": "c_c8c2df6d9f51e45e", "name": "pay", "arguments": {"n": 2}, "result_id": null}}');
CREATE TABLE reach_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT reach_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "reach_version" VALUES('0008');
CREATE INDEX reach_calls_by_owner ON reach_calls (user_id, conversation, digest);
CREATE INDEX reach_calls_by_status ON reach_calls (status);
CREATE INDEX reach_messages_by_owner ON reach_messages (user_id, conversation, number);
CREATE INDEX reach_examples_by_tool ON reach_examples (tool, user_id, source);
CREATE INDEX reach_examples_by_user ON reach_examples (user_id, source);
CREATE INDEX reach_runs_by_owner ON reach_runs (user_id, conversation);
CREATE INDEX reach_events_by_kind ON reach_events (kind, at);
CREATE INDEX reach_events_by_owner ON reach_events (user_id, conversation, at);
CREATE INDEX reach_starts_by_tool ON reach_starts (tool, at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('reach_events',6);
COMMIT;
